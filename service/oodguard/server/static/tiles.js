// Kept images as tiles in groups, which can be selected and enlarged.

import { byId, element, short, when, write } from "./common.js";
import { live } from "./live.js";
import { clearNearest, showNearest } from "./nearest.js";
import { admin } from "./server.js";

const tiles = new Map(); // id -> { image, tile }

export const shownIds = () => [...tiles.keys()];
export const selectedImages = () => [...tiles.values()].filter(({ tile }) => isSelected(tile)).map(({ image }) => image);

const isSelected = (tile) => tile.ariaPressed === "true";
const select = (tile, selected) => (tile.ariaPressed = String(selected));

export function deselect(images) {
  for (const { id } of images) if (tiles.has(id)) select(tiles.get(id).tile, false);
}

// An <img> cannot send the token, so each picture is fetched as it scrolls into view.
const pictures = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting)) {
    pictures.unobserve(target);
    admin(`review/images/${target.dataset.id}`, { as: "blob", unprompted: true }).then(
      (blob) => (target.src = URL.createObjectURL(blob)),
      (error) => (target.alt = error.status === 404 ? "No longer kept" : "Not loaded"),
    );
  }
}, { rootMargin: "400px" });

// It may have been opened again by the time that this event comes.
byId("enlarged").onclose = () => byId("enlarged").open || clearNearest("enlarged-nearest");

export function labelText(label) {
  if (label === null) return "no class";
  return live.model.classes.includes(label) ? label : `${label} (new)`;
}

function caption({ labelled, label, predicted }) {
  if (!labelled) return { className: "unlabelled", textContent: `${predicted}?` };
  return { className: live.model.classes.includes(label) ? "known" : "foreign", textContent: labelText(label) };
}

const details = ({ name, predicted, ood_score, rejected, seen_at }) =>
  [name, `closest class ${predicted}`, `OOD score ${short(ood_score)}`, `${rejected ? "rejected" : "accepted"} on ${when(seen_at)}`].filter(Boolean).join(" · ");

function makeTile(image) {
  const picture = element("img", { alt: "" }), title = details(image);
  picture.dataset.id = image.id;
  pictures.observe(picture);
  const tile = element("button", { className: "tile", title, ariaPressed: "false" }, picture, element("span", caption(image)));
  tile.onclick = () => select(tile, !isSelected(tile));
  tiles.set(image.id, { image, tile });
  const onclick = () => {
    byId("enlarged-image").src = picture.src;
    write("enlarged-caption", title);
    byId("enlarged").showModal();
    if (live.model.examples) showNearest("enlarged-nearest", `examples/nearest/${image.id}`);
  };
  return element("div", { className: "kept" }, tile, element("button", { className: "enlarge", title: "Enlarge", ariaLabel: "Enlarge", onclick }, "⤢"));
}

function makeGroup([title, images]) {
  const grid = element("div", { className: "tiles" }, ...images.map(makeTile));
  // The unlabelled ones first, so that labelling the rest of a group overwrites nothing.
  const onclick = () => {
    const members = images.map(({ id }) => tiles.get(id)).filter(Boolean);
    const waiting = members.filter(({ image }) => !image.labelled), wanted = waiting.length ? waiting : members;
    const selected = wanted.some(({ tile }) => !isSelected(tile));
    for (const { tile } of wanted) select(tile, selected);
  };
  const heading = element("div", { className: "row" }, element("h3", {}, `${title}: ${images.length}`), element("button", { onclick }, "Select"));
  return element("section", { className: "group" }, heading, grid);
}

// `groups` is a list of `[title, images]`.
export function showTiles(groups) {
  pictures.disconnect();
  for (const picture of byId("groups").querySelectorAll("img")) URL.revokeObjectURL(picture.src);
  tiles.clear();
  byId("groups").replaceChildren(...groups.map(makeGroup));
}

// Brings the tiles into line with the server's `images`, without moving any under the pointer.
export function updateTiles(images) {
  const kept = new Map(images.map((image) => [image.id, image]));
  for (const [id, entry] of tiles) {
    const { tile } = entry, image = kept.get(id);
    Object.assign(tile.lastChild, image ? caption(image) : { className: "gone", textContent: "no longer kept" });
    if (image) {
      entry.image = image;
    } else {
      tile.disabled = true;
      select(tile, false);
      tiles.delete(id);
    }
  }
}
