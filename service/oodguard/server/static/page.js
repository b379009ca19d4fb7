// Keeps the page up to date with the server.

import { byId, call, element, percent, row, say } from "./common.js";
import { updateHistogram } from "./histogram.js";
import { introduce } from "./photo.js";
import { offerReview } from "./review.js";
import { showThreshold } from "./threshold.js";

const POLL_MILLISECONDS = 2000, MOST_CLASSES = 12;
const SIGNALS = { scores: "Scores", class_mix: "Class mix" };
let shownDigest, shownRevision;

function showTraffic({ images, ood_rate, classes, drift }, threshold) {
  const [low, high] = threshold.reject_rate_interval;
  byId("ood-rate").textContent = images ? percent(ood_rate) : "no traffic yet";
  say("traffic", `Of this replica's last ${images} images. The target is ${percent(threshold.reject_rate)}; ` +
    `in-distribution traffic should give ${percent(low)} to ${percent(high)} in the long run.`);
  byId("drift").replaceChildren(
    ...Object.entries(drift).map(([signal, { alarm }]) =>
      element("li", { className: alarm ? "rejected" : "accepted" }, `${SIGNALS[signal]}: ${alarm ? "drifting" : "no drift seen"}`)),
  );
  const change = ({ recent, calibration }) => Math.abs(recent - (calibration ?? 0));
  const shown = images ? classes.sort((a, b) => change(b) - change(a)).slice(0, MOST_CLASSES) : [];
  byId("mix").replaceChildren(
    ...shown.map(({ label, recent, calibration }) => row(label, calibration === null ? "" : percent(calibration), percent(recent))),
  );
}

async function refresh() {
  const traffic = await call("traffic"), { digest, threshold } = traffic;
  if (digest !== shownDigest) {
    const model = await call("model");
    byId("model").textContent = `${model.name} · ${model.method} · on ${model.device}`;
    introduce(model);
    offerReview(model);
    if (shownDigest) updateHistogram({ verdict: null });
    [shownDigest, shownRevision] = [digest, null];
  }
  showTraffic(traffic, threshold);
  if (threshold.revision !== shownRevision) {
    updateHistogram({ calibration: await call("threshold/histogram"), traffic });
    await showThreshold(threshold);
    shownRevision = threshold.revision;
  }
  updateHistogram({ traffic });
}

async function poll() {
  try {
    if (!document.hidden || !shownDigest) await refresh();
    byId("offline").textContent = "";
  } catch (error) {
    byId("offline").textContent = `These figures are not live. ${error.message}`;
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

poll();
