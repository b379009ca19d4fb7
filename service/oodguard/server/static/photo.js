// Sends a photo to /predict and shows the verdict.

import { byId, call, element, percent, row, say, short } from "./common.js";
import { updateHistogram } from "./histogram.js";

const MOST_CLASSES = 50;
let latestPhoto;

function show(kind, headline, detail, predictions = []) {
  say("verdict", headline, kind);
  say("detail", detail);
  byId("classes").replaceChildren(
    ...predictions.map(({ label, probability }) => row(label, element("progress", { value: probability }), percent(probability))),
  );
}

export function introduce({ classes }) {
  const known = classes.slice(0, MOST_CLASSES).join(", ") + (classes.length > MOST_CLASSES ? "…" : ".");
  if (!latestPhoto) show("", "No photo yet", `This model knows: ${known}`);
}

function showVerdict(verdict) {
  const { rejected, label, ood_score, threshold, p_value, predictions } = verdict;
  show(
    rejected ? "rejected" : "accepted",
    rejected ? "Rejected: I don't know this" : `Accepted: ${label}`,
    `Score ${short(ood_score)}, against γ = ${short(threshold)}. ` +
      `About ${percent(p_value)} of in-distribution photos score this high.`,
    predictions,
  );
  updateHistogram({ verdict });
}

async function judge(photo) {
  if (!photo) return;
  latestPhoto = photo;
  const preview = byId("preview"), body = new FormData();
  URL.revokeObjectURL(preview.src);
  preview.src = URL.createObjectURL(photo);
  show("", "Judging…", photo.name);
  updateHistogram({ verdict: null });
  body.append("image", photo);
  try {
    const verdict = await call("predict", { method: "POST", body });
    if (photo === latestPhoto) showVerdict(verdict);
  } catch (error) {
    if (photo === latestPhoto) show("failed", "No verdict", `${photo.name}: ${error.message}`);
  }
}

// Browsers cannot show every format that the server reads.
byId("preview").onload = byId("preview").onerror = (event) => (event.target.hidden = event.type === "error");
byId("file").onchange = (event) => {
  judge(event.target.files[0]);
  event.target.value = "";
};
document.onpaste = (event) => judge(event.clipboardData.files[0]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") judge(event.dataTransfer.files[0]);
};
