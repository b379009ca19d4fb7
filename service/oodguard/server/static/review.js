// Reviewing kept images: labelling, exporting, discarding, and recalibrating from the sample.

import { Problem, action, byId, counted, element, explain, letsIn, percent, report, short, write } from "./common.js";
import { chooseClasses, download } from "./export.js";
import { changeThreshold, live, onUpdate } from "./live.js";
import { POOLS, notices, unlabelled } from "./pools.js";
import { admin, post } from "./server.js";
import { deselect, selectedImages, showTiles, shownIds, updateTiles } from "./tiles.js";

const LABEL_STATUS = "label-status", TOOL_STATUS = "review-status", SYNC_MILLISECONDS = 10_000;
// The name of the view that is open, and the server's latest answer to GET /review.
let pool = null, kept = null, readAt = 0, reads = 0;

function showSelection() {
  write("selected", `${selectedImages().length} selected`);
}

function render() {
  for (const name of Object.keys(POOLS)) byId(`show-${name}`).ariaPressed = String(name === pool);
  byId("labelling").hidden = byId("tools").hidden = !pool;
  const images = pool ? POOLS[pool].images(kept) : [], shown = new Set(shownIds());
  const inView = images.filter(({ id }) => shown.has(id));
  byId("show-new").hidden = inView.length === images.length;
  write("show-new", `Show ${images.length - inView.length} new`);
  byId("review-notices").replaceChildren(...(pool ? notices(pool, kept) : []).map((text) => element("li", {}, text)));
  write("review-summary", pool ? POOLS[pool].summary(inView) : "See and label the images that this server has kept. It needs the admin token.");
  if (!pool) return;
  const names = new Set([...live.model.classes, ...kept.labelled.map(({ label }) => label).filter(Boolean)]);
  if (names.size !== byId("labels").children.length) byId("labels").replaceChildren(...[...names].map((value) => element("option", { value })));
  write("discard", POOLS[pool].discard);
  byId("export-hidden").hidden = !kept.hidden.labelled;
  byId("from-sample").hidden = pool !== "sample";
  byId("from-sample").disabled = !inView.length || unlabelled(inView).length > 0;
  showSelection();
}

// Resolves to false if a later read, or a swap, has made this one's answer old.
async function read(query, options) {
  const turn = ++reads;
  readAt = Date.now();
  const answer = await admin(`review${query}`, options);
  if (turn === reads) kept = answer;
  return turn === reads;
}

async function open(name) {
  while (!(await read("")));
  pool = name;
  write(TOOL_STATUS, "");
  showTiles(POOLS[pool].groups(kept));
  render();
}

// The tiles show only what the server has stored, whoever labelled them.
async function sync(options) {
  if (!pool || !(await read("?grouped=false", options))) return;
  updateTiles([...kept.rejects.flat(), ...kept.queue, ...kept.sample, ...kept.labelled]);
  render();
}

// `save` sends a change for the selected images, and resolves to how many took it.
async function changeSelected(save, done) {
  const chosen = selectedImages();
  if (!chosen.length) throw new Problem("Select some images first.");
  const saved = await save(chosen);
  deselect(chosen);
  await sync();
  const missed = chosen.length - saved;
  if (!missed) return report(LABEL_STATUS, `${done} ${counted(saved, "image")}.`, "accepted");
  throw new Problem(`${done} ${saved} of ${counted(chosen.length, "image")}. The rest are no longer kept, or someone else has just labelled them.`);
}

async function send(path, images, body) {
  if (!images.length) return 0;
  try {
    return (await post(path, { ids: images.map(({ id }) => id), ...body })).images;
  } catch (error) {
    if (error.status !== 404) throw error;
    return 0;
  }
}

// Only a label that this operator has seen may be replaced.
const labelSelected = (label) => changeSelected(async (images) =>
  (await send("review/labels", unlabelled(images), { label, replace: false })) +
  (await send("review/labels", images.filter(({ labelled }) => labelled), { label })), "Labelled");

async function recalibrate() {
  // Images that arrived after this view was opened are left out, or labelling would never end.
  const fields = { through: Math.max(...shownIds()) };
  const preview = () => post("review/recalibrate", { ...fields, dry_run: true });
  const effect = await preview().catch((error) => {
    if (error.code !== "lets_in_too_much" || !confirm(`${error.message}\n\nGo on all the same?`)) throw error;
    fields.force = true;
    return preview();
  });
  const question = `Move the threshold from ${short(effect.previous_threshold)} to ${short(effect.threshold)}? ` +
    `It is set to reject ${percent(effect.reject_rate)} of familiar photos, going by ${counted(effect.n, "image")} of known classes. ` +
    `It lets in ${letsIn(effect.outliers_accepted)}.`;
  if (confirm(question)) await changeThreshold(TOOL_STATUS, "review/recalibrate", fields, effect.revision);
}

// The question, and the check that nothing was labelled meanwhile, go by what is on screen.
async function discard() {
  const { question, query } = POOLS[pool];
  if (!confirm(question(kept))) return;
  const { images } = await admin(`review/pools/${pool}?${new URLSearchParams(query(kept))}`, { method: "DELETE", changes: true })
    .finally(() => open(pool));
  report(TOOL_STATUS, pool === "sample" ? "A new sample has begun." : `Deleted ${counted(images, "image")}.`);
}

async function offerExport(kind) {
  await sync();
  chooseClasses(kind, kept.labelled);
}

async function exportHidden() {
  // Images of no class come apart, since `fit` would take their folder for a class.
  for (const classes of ["all", "none"]) {
    await download(`hidden-${classes}`, { classes, hidden: true }).catch((error) => {
      if (error.status !== 404) throw error;
    });
  }
}

onUpdate(({ newModel }) => {
  if (newModel) {
    byId("review").hidden = !live.model.review;
    byId("export").close();
    write(LABEL_STATUS, pool ? "Another model has been swapped in, so the earlier one's images are hidden." : "");
    byId(LABEL_STATUS).className = "status";
    [pool, reads] = [null, reads + 1];
    showTiles([]);
    render();
  } else if (Date.now() - readAt > SYNC_MILLISECONDS) {
    sync({ unprompted: true }).catch((error) => write("review-summary", `These images may be out of date. ${explain(error)}`));
  }
});

const clicks = {
  [LABEL_STATUS]: {
    "show-rejects": () => open("rejects"),
    "show-queue": () => open("queue"),
    "show-sample": () => open("sample"),
    "show-labelled": () => open("labelled"),
    "show-new": () => open(pool),
    "no-class": () => labelSelected(null),
    unlabel: () => changeSelected((images) => send("review/unlabel", images), "Removed the label from"),
  },
  [TOOL_STATUS]: {
    "export-all": () => offerExport("all"),
    "export-new": () => offerExport("new"),
    "export-none": () => download("none", { classes: "none" }),
    "export-hidden": exportHidden,
    "from-sample": recalibrate,
    discard,
  },
};
for (const [status, handlers] of Object.entries(clicks)) {
  for (const [id, handler] of Object.entries(handlers)) byId(id).onclick = action(status, handler);
}
byId("labelling").onsubmit = action(LABEL_STATUS, () => labelSelected(byId("label").value));
// A double click on Label would submit twice, and the second would find nothing selected.
byId("give-label").onclick = (event) => event.detail < 2;
byId("groups").onclick = showSelection;
