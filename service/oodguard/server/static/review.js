// The kept images: looking, labelling, exporting, and recalibrating from the random sample.

import { byId, call, element, percent, post, reporting, request, say, short, when } from "./common.js";
import { announcement } from "./threshold.js";

const STATUS = "review-status";
const tiles = new Map(); // id -> { image, tile }
let knownClasses = [], pool, capacity;

const shownImages = () => [...tiles.values()].map(({ image }) => image);
const selected = () => [...tiles.values()].filter(({ tile }) => tile.ariaPressed === "true");

// An <img> cannot send the token, so each picture is fetched as it scrolls into view.
const pictures = new IntersectionObserver((entries) => {
  for (const { isIntersecting, target } of entries) {
    if (!isIntersecting) continue;
    pictures.unobserve(target);
    request(`review/images/${target.dataset.id}`)
      .then(async (response) => (target.src = URL.createObjectURL(await response.blob())))
      .catch(() => (target.alt = "No longer kept"));
  }
}, { rootMargin: "400px" });

export function offerReview(model) {
  knownClasses = model.classes;
  byId("review").hidden = !model.review;
  byId("tools").hidden = true;
  clear();
}

function clear() {
  pictures.disconnect();
  tiles.clear();
  byId("groups").replaceChildren();
}

function select(tile, pressed) {
  tile.ariaPressed = String(pressed);
}

function caption({ image, tile }) {
  const { labelled, label, predicted } = image;
  const kind = !labelled ? "unlabelled" : knownClasses.includes(label) ? "known" : "foreign";
  const text = !labelled ? `${predicted}?` : label === null ? "no class" : kind === "known" ? label : `${label} (new)`;
  Object.assign(tile.lastChild, { className: kind, textContent: text });
}

function makeTile(image) {
  const picture = element("img", { alt: "", onload: () => URL.revokeObjectURL(picture.src) });
  picture.dataset.id = image.id;
  pictures.observe(picture);
  const title = [image.name, `score ${short(image.ood_score)}`, when(image.seen_at)].filter(Boolean).join(" · ");
  const tile = element("button", { className: "tile", title, ariaPressed: "false" }, picture, element("span", {}));
  tile.onclick = () => select(tile, tile.ariaPressed !== "true");
  tiles.set(image.id, { image, tile });
  caption(tiles.get(image.id));
  return tile;
}

function makeGroup(title, images) {
  const members = images.map(makeTile);
  const onclick = () => {
    const waiting = members.filter((_, index) => !images[index].labelled);
    const wanted = waiting.length ? waiting : members;
    const pressed = wanted.some((tile) => tile.ariaPressed !== "true");
    for (const tile of wanted) select(tile, pressed);
  };
  const heading = element("div", { className: "row" }, element("h3", {}, `${title}: ${images.length}`), element("button", { onclick }, "Select"));
  return element("section", { className: "group" }, heading, element("div", { className: "tiles" }, ...members));
}

function summarise() {
  const images = shownImages(), waiting = images.filter((image) => !image.labelled).length;
  const names = new Set([...knownClasses, ...images.map((image) => image.label).filter(Boolean)]);
  byId("labels").replaceChildren(...[...names].map((value) => element("option", { value })));
  byId("selected").textContent = `${selected().length} selected`;
  byId("from-sample").hidden = pool !== "sample";
  byId("from-sample").disabled = waiting > 0 || !images.length;
  const period = images.length ? `, since ${when(tiles.get(Math.min(...tiles.keys())).image.seen_at)}` : "";
  return pool === "sample"
    ? `${images.length} of at most ${capacity} images drawn at random${period}. ${waiting} need a label before γ can be set from them.`
    : `${images.length} rejected images, ${waiting} unlabelled. These never set γ.`;
}

async function show(wanted) {
  const { rejects, sample, size } = await call("review");
  [pool, capacity] = [wanted, size];
  clear();
  const groups = pool === "sample"
    ? [...Map.groupBy(sample, (image) => image.predicted)].map(([name, images]) => makeGroup(`Predicted as ${name}`, images))
    : rejects.map((images, index) => makeGroup(`Group ${index + 1}`, images));
  byId("groups").append(...groups);
  byId("tools").hidden = false;
  for (const name of ["rejects", "sample"]) byId(`show-${name}`).ariaPressed = String(name === pool);
  say(STATUS, summarise());
}

async function labelSelected(label) {
  const chosen = selected();
  if (!chosen.length) throw new Error("Select some images first.");
  const answer = await post("review/labels", { ids: chosen.map(({ image }) => image.id), label });
  for (const each of chosen) {
    Object.assign(each.image, { labelled: true, label: answer.label });
    caption(each);
    select(each.tile, false);
  }
  say(STATUS, summarise());
}

async function download(classes) {
  const href = URL.createObjectURL(await (await request(`review/export?classes=${classes}`)).blob());
  element("a", { href, download: `review-${classes}.zip` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function recalibrate() {
  // Images that arrived after this view was loaded are left out, or labelling would never end.
  const through = Math.max(...tiles.keys());
  const effect = await post("review/recalibrate", { through, dry_run: true });
  const question = `Move γ from ${short(effect.previous_threshold)} to ${short(effect.threshold)}? ` +
    `It rejects ${percent(effect.reject_rate)}, going by ${effect.n} in-distribution images.`;
  if (!confirm(question)) return;
  say(STATUS, announcement(await post("review/recalibrate", { through, expected_revision: effect.revision })), "note accepted");
}

async function discard() {
  if (!confirm(`Delete ${pool === "sample" ? "the sample" : "the rejects outside the sample"}, labels and all?`)) return;
  await call(`review/pools/${pool}`, { method: "DELETE" });
  await show(pool);
}

const clicks = {
  "show-rejects": () => show("rejects"),
  "show-sample": () => show("sample"),
  "no-class": () => labelSelected(null),
  "export-all": () => download("all"),
  "export-new": () => download("new"),
  "from-sample": recalibrate,
  discard,
};
for (const [id, handler] of Object.entries(clicks)) byId(id).onclick = reporting(STATUS, handler);
byId("labelling").onsubmit = reporting(STATUS, () => labelSelected(byId("label").value));
byId("groups").onclick = summarise;
