// Sends each chosen photo to /predict, and shows the verdicts.

import { Problem, byId, counted, element, explain, percent, row, short, write } from "./common.js";
import { secretFor } from "./credentials.js";
import { markHistogram } from "./histogram.js";
import { live, onUpdate, refresh, versionOf } from "./live.js";
import { clearNearest, showNearest } from "./nearest.js";
import { call } from "./server.js";
import { showTaught } from "./teaching.js";

const UPLOAD_SECONDS = 60, BYTES_A_MEGABYTE = 1e6;
// A photo is `{ file, url, tile }` and, once judged, a `verdict` with its `version`, or a `problem`.
let photos = [], current = null, judging = false;
// The verdict that the nearest training photos on screen belong to.
let explained = null;

// How a photo stands: its `kind` is its CSS class and its word in the summary.
function outcome({ file, verdict, version, problem }) {
  if (problem) return { kind: "failed", caption: "no verdict", headline: "No verdict", detail: `${file.name}: ${problem}` };
  if (!verdict) return { kind: "waiting", caption: "…", headline: "Judging…", detail: file.name };
  if (live.version && version !== live.version) {
    const detail = `The ${version.startsWith(live.model.digest) ? "threshold" : "model"} has changed since ${file.name} was judged.`;
    return { kind: "outdated", caption: "outdated", headline: "Out of date", detail };
  }
  const { rejected, uncertain, label, ood_score, threshold, p_value } = verdict;
  const detail = `OOD score ${short(ood_score)}, ${rejected ? "at or above" : "below"} the threshold of ${short(threshold)}. ` +
    `About ${percent(p_value)} of familiar photos score this high.`;
  if (uncertain && !rejected) {
    const why = " The model is not confident enough of the class to keep to its bound on wrong answers.";
    return { kind: "uncertain", caption: `${label}?`, headline: `Uncertain: perhaps ${label}`, detail: detail + why, verdict, bars: "Likeliest classes" };
  }
  return rejected
    ? { kind: "rejected", caption: "rejected", headline: "Rejected: I don't know this", detail, verdict, bars: "Closest known classes" }
    : { kind: "accepted", caption: label, headline: `Accepted: ${label}`, detail, verdict, bars: "Likeliest classes" };
}

const NO_PHOTO = { kind: "waiting", headline: "No photo yet", detail: "A photo of one of the model's classes should be accepted, and anything else rejected." };

function showCurrent() {
  const { kind, headline, detail, verdict, bars = "" } = current ? outcome(current) : NO_PHOTO;
  byId("verdict").className = kind;
  write("verdict", headline);
  write("detail", detail);
  write("classes-caption", bars);
  const bar = ({ label, probability }) => row(label, element("progress", { value: probability }), percent(probability));
  byId("classes").replaceChildren(...(verdict?.predictions ?? []).map(bar));
  byId("judge-again").hidden = kind !== "outdated" && kind !== "failed";
  markHistogram({ verdict });
  showTaught(current?.file, verdict);
  if (verdict !== explained) {
    explained = verdict;
    clearNearest("nearest");
    byId("show-nearest").hidden = !(verdict && live.model?.examples);
    // A rejection is explained unasked, unless that would mean asking for the token.
    if (kind === "rejected" && live.model?.examples && secretFor("token")) explainCurrent({ unprompted: true });
  }
}

async function explainCurrent(options) {
  const verdict = explained, body = new FormData();
  body.append("image", current.file);
  byId("show-nearest").hidden = true;
  const shown = await showNearest("nearest", "examples/nearest", { method: "POST", body, seconds: UPLOAD_SECONDS, ...options });
  if (shown === false && verdict === explained) byId("show-nearest").hidden = false;
}

function render() {
  showCurrent();
  const outcomes = photos.map(outcome);
  photos.forEach((photo, index) => {
    photo.tile.ariaPressed = String(photo === current);
    Object.assign(photo.tile.lastChild, { className: outcomes[index].kind, textContent: outcomes[index].caption });
  });
  const counts = [...Map.groupBy(outcomes, ({ kind }) => kind)].map(([kind, { length }]) => `${length} ${kind}`);
  write("batch-summary", `${counted(photos.length, "photo")}: ${counts.join(", ")}`);
  byId("batch").hidden = photos.length < 2;
}

function choose(photo) {
  current = photo;
  byId("preview").hidden = true;
  if (photo) byId("preview").src = photo.url;
  render();
}

async function verdictOn(file) {
  const limit = live.model?.limits.image_bytes;
  if (file.size > limit) throw new Problem(`It is over this server's limit of ${short(limit / BYTES_A_MEGABYTE)} MB.`);
  // Left to fetch, a folder or a file that has gone would look like a fault of the network.
  const content = await file.arrayBuffer().catch(() => {
    throw new Problem("It cannot be read. If it is a folder, drop the files that are in it.");
  });
  const body = new FormData();
  body.append("image", new Blob([content]), file.name);
  return call("predict", { method: "POST", body, needs: "key", seconds: UPLOAD_SECONDS });
}

const unjudged = () => photos.filter(({ verdict, problem }) => !verdict && !problem);

async function judgeWaiting() {
  render();
  if (judging) return;
  judging = true;
  await refresh();
  for (let photo; ([photo] = unjudged(), photo); render()) {
    const digest = live.model?.digest;
    try {
      const verdict = await verdictOn(photo.file), version = versionOf(digest, verdict.revision);
      if (version !== live.version) await refresh();
      Object.assign(photo, { verdict, version });
    } catch (error) {
      // A user who declined to give the key is not asked again for each photo.
      for (const each of error.status === 401 ? unjudged() : [photo]) each.problem = explain(error);
    }
  }
  judging = false;
  refresh();
}

function addPhotos(files) {
  const added = [...files].map((file) => {
    const photo = { file, url: URL.createObjectURL(file) };
    const picture = element("img", { src: photo.url, alt: "", loading: "lazy", onerror: () => (picture.className = "blank") });
    photo.tile = element("button", { className: "tile", title: file.name, onclick: () => choose(photo) }, picture, element("span", {}));
    return photo;
  });
  if (!added.length) return;
  photos = [...added, ...photos];
  byId("photos").prepend(...added.map(({ tile }) => tile));
  choose(added[0]);
  judgeWaiting();
}

onUpdate(({ newVersion }) => newVersion && render());

byId("judge-again").onclick = () => {
  for (const photo of photos) {
    if (["outdated", "failed"].includes(outcome(photo).kind)) Object.assign(photo, { verdict: null, problem: null });
  }
  judgeWaiting();
};
byId("show-nearest").onclick = () => explainCurrent();
byId("clear-photos").onclick = () => {
  for (const { url } of photos.splice(0)) URL.revokeObjectURL(url);
  byId("photos").replaceChildren();
  choose(null);
};
// Browsers cannot show every format that the server reads.
byId("preview").onload = () => (byId("preview").hidden = !current);
byId("file").onchange = ({ target }) => {
  addPhotos(target.files);
  target.value = "";
};
document.onpaste = (event) => addPhotos(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("drop").classList.toggle("over", event.type === "dragover");
  if (event.type !== "drop") return;
  addPhotos(event.dataTransfer.files);
  byId("photo-panel").scrollIntoView({ block: "nearest" });
};
