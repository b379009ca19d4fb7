// Teaching from chosen files or review images, the lessons in force, and the example behind a rejection.

import { Problem, action, byId, counted, element, explain, percent, write } from "./common.js";
import { secretFor } from "./credentials.js";
import { change, live, onUpdate } from "./live.js";
import { admin, call } from "./server.js";
import { deselect, selectedImages } from "./tiles.js";

const STATUS = "lesson-status", TEACH_BUTTONS = ["teach-files", "teach-photo", "teach-selected"];
const pictures = new Map(); // an example's id -> a promise of its address, or of null
let listed = null, shown = {};

function picture(id, name) {
  if (!pictures.has(id)) {
    const loading = admin(`teach/examples/${id}`, { as: "blob", unprompted: true });
    pictures.set(id, loading.then(URL.createObjectURL, () => (pictures.delete(id), null)));
  }
  const image = element("img", { alt: "", title: name, className: "blank" });
  pictures.get(id).then((src) => src && Object.assign(image, { src, className: "" }));
  return image;
}

const exampleTile = ({ id, name }) =>
  element("div", { className: "tile" }, ...(name === null ? [] : [picture(id, name)]), element("span", {}, name || id));

function lessonSection({ id, name, examples }) {
  const title = `${name || id}: ${counted(examples.length, "example")}`;
  const remove = (revision) => admin(`teach/${id}?expected_revision=${revision}`, { method: "DELETE", changes: true });
  const onclick = action(STATUS, () => confirm(`Remove the lesson ${title}? The history can restore it.`) && change(STATUS, remove));
  const heading = element("div", { className: "row" }, element("h3", {}, title), element("button", { onclick }, "Remove"));
  return element("section", { className: "lesson" }, heading, element("div", { className: "tiles" }, ...examples.map(exampleTile)));
}

async function list(options) {
  const { version } = live, { lessons } = await admin("teach", options);
  listed = { version, lessons };
  render();
}

function render() {
  const count = live.threshold.lessons.length, { cannot_teach } = live.model;
  if (listed?.version !== live.version || !secretFor("token")) listed = null;
  write("lessons-summary", cannot_teach ?? (count ? `${counted(count, "lesson")} in force.` : "No lessons yet."));
  for (const id of TEACH_BUTTONS) Object.assign(byId(id), { disabled: Boolean(cannot_teach), title: cannot_teach ?? "" });
  write("review-cannot-teach", cannot_teach ?? "");
  byId("show-lessons").hidden = !count || Boolean(listed);
  if (shown.listed !== listed) byId("lessons").replaceChildren(...(listed?.lessons ?? []).map(lessonSection));
  const example = shown.verdict?.taught_example;
  if (shown.listed !== listed || shown.example !== example) byId("taught-by").replaceChildren(...(example ? blame(example) : []));
  Object.assign(shown, { listed, example });
}

function blame(id) {
  const lesson = listed?.lessons.find(({ examples }) => examples.some((each) => each.id === id));
  if (!lesson) return [element("p", { className: "note" }, `It looks like the taught example ${id}. “Show lessons” shows which photo that is.`)];
  return [
    element("p", { className: "note" }, `It looks like this example of the lesson ${lesson.name || lesson.id}:`),
    element("div", { className: "tiles" }, exampleTile(lesson.examples.find((each) => each.id === id))),
  ];
}

// Called with the photo that is on show, and its verdict unless that is out of date.
export function showTaught(file, verdict) {
  Object.assign(shown, { file, verdict });
  byId("teach-photo").hidden = !verdict || verdict.rejected;
  if (live.threshold) render();
}

function form(files, fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  for (const file of files) body.append("images", file, file.name);
  return body;
}

// `bodyOf` adds the examples to the request's other fields. Resolves to whether it taught them.
async function teach(statusId, bodyOf) {
  const fields = { name: byId("lesson-name").value.trim() };
  const send = (more) => admin("teach", { method: "POST", body: bodyOf({ ...fields, ...more }), changes: !more.dry_run });
  const effect = await send({ dry_run: true }).catch((error) => {
    if (error.code !== "looks_known" || !confirm(`${error.message}\n\nTeach them all the same?`)) throw error;
    fields.force = true;
    return send({ dry_run: true });
  });
  const question = `Reject what looks like ${counted(effect.lesson.examples.length, "example")}? ` +
    `The threshold will still reject ${percent(effect.reject_rate)} of familiar photos.` +
    effect.refused.map(({ name, reason }) => `\nLeft out: ${name}. ${reason}`).join("");
  if (!confirm(question)) return false;
  await change(statusId, (expected_revision) => send({ expected_revision }), effect.revision);
  byId("lesson-name").value = "";
  return true;
}

onUpdate(async ({ newVersion }) => {
  render();
  try {
    // A recalibration from photos can make a model teachable.
    if (newVersion && live.model.cannot_teach) live.model.cannot_teach = (await call("model")).cannot_teach;
    if (!listed && live.threshold.lessons.length && secretFor("token")) await list({ unprompted: true });
  } catch (error) {
    if (error.status !== 401) write("lessons-summary", `The lessons cannot be read. ${explain(error)}`);
  }
});

byId("show-lessons").onclick = action(STATUS, () => list());
byId("teach-files").onclick = () => byId("lesson-files").click();
byId("lesson-files").onchange = action(STATUS, () => {
  const files = [...byId("lesson-files").files];
  byId("lesson-files").value = "";
  return files.length && teach(STATUS, (fields) => form(files, fields));
});
byId("teach-photo").onclick = action("photo-status", () => {
  const { file } = shown;
  return teach("photo-status", (fields) => form([file], fields));
});
byId("teach-selected").onclick = action("label-status", async () => {
  const chosen = selectedImages(), ids = chosen.map(({ id }) => id);
  if (!ids.length) throw new Problem("Select some images first.");
  if (await teach("label-status", (fields) => JSON.stringify({ ...fields, ids }))) deselect(chosen);
  byId("groups").click(); // It counts the selected images again.
});
