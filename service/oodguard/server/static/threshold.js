// γ's history, and the slider that previews a reject rate before applying it.

import { byId, call, element, percent, post, reporting, row, say, short, when } from "./common.js";
import { updateHistogram } from "./histogram.js";

const REVISIONS_SHOWN = 8;
let previewed;

const sliderRate = () => Number((byId("rate").value / 100).toFixed(3));

function setPreview(preview) {
  previewed = preview;
  byId("apply").disabled = !preview;
  updateHistogram({ preview });
}

export const announcement = ({ revision, threshold, n }) =>
  `Revision ${revision} is live: γ = ${short(threshold)}, from ${n} images.`;

async function change(route, body) {
  const answer = await post(`threshold/${route}`, body);
  setPreview(null);
  say("effect", announcement(answer), "note accepted");
}

export async function showThreshold(live) {
  if (previewed?.revision !== live.revision) {
    if (previewed) say("effect", "γ has changed meanwhile. Move the slider to preview again.");
    setPreview(null);
    byId("rate").value = live.reject_rate * 100;
    byId("rate-shown").textContent = percent(live.reject_rate);
  }
  const { revisions } = await call(`threshold/history?last=${REVISIONS_SHOWN}`);
  byId("history").replaceChildren(
    ...revisions.reverse().map(({ revision, source, created_at, threshold, reject_rate }) => {
      const onclick = reporting("effect", () => change("rollback", { revision, expected_revision: live.revision }));
      return row(
        element("span", {}, `${revision} · ${source}`, element("small", {}, when(created_at))),
        short(threshold),
        percent(reject_rate),
        revision === live.revision ? "live" : element("button", { onclick }, "Restore"),
      );
    }),
  );
}

byId("rate").oninput = reporting("effect", async () => {
  const rate = sliderRate();
  byId("rate-shown").textContent = percent(rate);
  setPreview(null);
  const preview = await call(`threshold/preview?reject_rate=${rate}`).catch((error) => error);
  if (rate !== sliderRate()) return; // the slider has moved on
  if (preview instanceof Error) throw preview;
  setPreview({ ...preview, rate });
  const [low, high] = preview.reject_rate_interval, recent = preview.recent_ood_rate;
  say("effect", `γ would be ${short(preview.threshold)}, and reject ${percent(low)} to ${percent(high)} of ` +
    `in-distribution photos${recent === null ? "" : ` and ${percent(recent)} of recent traffic`}.`);
});

byId("tune").onsubmit = reporting("effect", () =>
  change("recalibrate", { reject_rate: previewed.rate, expected_revision: previewed.revision }));
