// Downloading labelled images, with a choice of classes.

import { Problem, action, byId, counted, element, report, write } from "./common.js";
import { live } from "./live.js";
import { admin } from "./server.js";
import { labelText } from "./tiles.js";

const STATUS = "export-status", DOWNLOAD_SECONDS = 600;
const PURPOSES = {
  all: {
    title: "Export for fit",
    help: "Unzip it into your photos' folder, and fit again. If that folder has train/ and test/, move any new class into train/.",
  },
  new: { title: "Export new classes", help: "Unzip it into an empty folder, and give that to oodguard add-class." },
};

export async function download(name, query) {
  const blob = await admin(`review/export?${new URLSearchParams(query)}`, { as: "blob", seconds: DOWNLOAD_SECONDS });
  const href = URL.createObjectURL(blob);
  element("a", { href, download: `review-${name}.zip` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// `kind` is "all", where the model's own classes start ticked, or "new".
export function chooseClasses(kind, labelled) {
  const isWanted = (label) => live.model.classes.includes(label) === (kind === "all");
  const offered = labelled.filter(({ label }) => label !== null && (kind === "all" || isWanted(label)));
  if (!offered.length) throw new Problem(`No image is labelled with a ${kind === "new" ? "new " : ""}class yet.`);
  const choices = [...Map.groupBy(offered, ({ label }) => label)].sort(([a], [b]) => a.localeCompare(b)).map(([label, { length }]) =>
    element("label", {}, element("input", { type: "checkbox", value: label, checked: isWanted(label) }), ` ${labelText(label)}: ${counted(length, "image")}`));
  write("export-title", PURPOSES[kind].title);
  write("export-help", PURPOSES[kind].help);
  byId("export-classes").replaceChildren(...choices);
  byId("download").onclick = action(STATUS, async () => {
    const ticked = [...byId("export-classes").querySelectorAll(":checked")];
    if (!ticked.length) throw new Problem("Tick at least one class.");
    // The default choice is not spelt out, since a list of a thousand classes would not fit in an address.
    const untouched = choices.every(({ control }) => control.checked === isWanted(control.value));
    const byLabel = [["classes", kind], ...ticked.map(({ value }) => ["label", value])];
    await download(kind, untouched ? { classes: kind === "all" ? "known" : "new" } : byLabel);
    byId("export").close();
  });
  report(STATUS, "");
  byId("export").showModal();
}
