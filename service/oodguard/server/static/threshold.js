// The slider, which previews a reject rate before it is applied.

import { action, byId, explain, letsIn, percent, report, short, write } from "./common.js";
import { markHistogram } from "./histogram.js";
import { changeThreshold, live, onUpdate } from "./live.js";
import { call } from "./server.js";

const STATUS = "apply-status", USUAL_MAX_PERCENT = 30;
const slider = byId("rate");
// Null while the slider rests at the live rate. Else `{ rate }`, and then `preview` or `problem`.
let proposal = null;

function describe({ threshold, reject_rate_interval: [low, high], outliers_accepted }) {
  const { scores } = live.traffic, { confidence } = live.threshold;
  const recent = scores.filter((score) => score >= threshold).length / scores.length;
  return `The threshold would be ${short(threshold)}, and reject ${percent(low)} to ${percent(high)} of familiar photos` +
    (scores.length ? ` and ${percent(recent)} of recent traffic.` : ".") +
    ` It would let in ${letsIn(outliers_accepted)}.` +
    (confidence ? ` The current one's ${percent(confidence)} confidence would not carry over.` : "");
}

function render() {
  const { preview, problem, rate = live.threshold.reject_rate } = proposal ?? {};
  write("rate-shown", percent(rate));
  byId("apply").disabled = !preview;
  byId("effect").className = `note ${problem ? "failed" : proposal ? "previewing" : ""}`;
  if (!proposal) {
    write("effect", `This threshold lets in ${live.threshold.lessons.length ? "at most " : ""}${letsIn(live.threshold.outliers_accepted)}. ` +
      "Move the slider to preview another threshold. Nothing changes until you apply it.");
  }
  if (preview || problem) write("effect", problem ?? describe(preview));
  markHistogram({ preview });
}

async function propose(rate) {
  const mine = (proposal = { rate });
  render();
  try {
    mine.preview = await call(`threshold/preview?reject_rate=${rate}`);
  } catch (error) {
    mine.problem = explain(error);
  }
  if (proposal === mine) render();
}

function rest() {
  const livePercent = live.threshold.reject_rate * 100;
  proposal = null;
  slider.max = Math.min(Math.max(USUAL_MAX_PERCENT, Math.ceil(livePercent)), 99.9);
  slider.value = livePercent;
  slider.disabled = false;
}

onUpdate(({ newVersion }) => {
  if (newVersion) rest();
  render();
});

slider.oninput = () => {
  report(STATUS, "");
  propose(Number((slider.value / 100).toFixed(3)));
};

byId("apply").onclick = action(STATUS, () => changeThreshold(STATUS, "threshold/recalibrate", { reject_rate: proposal.rate }));
