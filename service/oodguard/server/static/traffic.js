// Recent traffic: the share rejected, the drift alarms and the mix of classes.

import { byId, counted, element, percent, row, write } from "./common.js";
import { live, onUpdate } from "./live.js";

const MOST_CLASSES = 50;
const SIGNALS = { scores: "Scores", class_mix: "Class mix" };

function showRate({ images, ood_rate }, { reject_rate, reject_rate_interval: [low, high] }) {
  byId("rate-figure").hidden = byId("mix-table").hidden = !images;
  write("ood-rate", percent(ood_rate));
  const scope = images ? `This server's last ${counted(images, "image")}, held against the current threshold.` : "This server has judged no images yet.";
  write("traffic", `${scope} The target is ${percent(reject_rate)}: familiar photos alone should give ${percent(low)} to ${percent(high)} in the long run.`);
}

function showDrift({ drift }) {
  const badge = ([signal, { alarm }]) =>
    element("li", { className: alarm ? "rejected" : "accepted" }, `${SIGNALS[signal]}: ${alarm ? "drifting" : "no drift seen"}`);
  byId("drift").replaceChildren(...Object.entries(drift).map(badge));
}

function showMix({ classes }) {
  const change = ({ recent, calibration }) => Math.abs(recent - (calibration ?? 0));
  const shown = classes.toSorted((a, b) => change(b) - change(a)).slice(0, MOST_CLASSES);
  byId("mix").replaceChildren(
    ...shown.map(({ label, recent, calibration }) => row(label, calibration === null ? "unknown" : percent(calibration), percent(recent))),
  );
}

onUpdate(() => {
  for (const show of [showRate, showDrift, showMix]) show(live.traffic, live.threshold);
});
