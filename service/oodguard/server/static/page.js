// Sends a photo to /predict and shows the verdict. Names reach the page as text only.

import { drawHistogram, short } from "./histogram.js";

const byId = (id) => document.getElementById(id);
const percent = (share) => `${(share * 100).toFixed(1)}%`;
let latestPhoto;

async function call(path, options) {
  const response = await fetch(path, options);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function show(kind, headline, detail, predictions = []) {
  Object.assign(byId("verdict"), { className: kind, textContent: headline });
  byId("detail").textContent = detail;
  byId("classes").replaceChildren();
  for (const { label, probability } of predictions) {
    const row = byId("classes").insertRow();
    row.insertCell().textContent = label;
    row.insertCell().append(Object.assign(document.createElement("progress"), { value: probability }));
    row.insertCell().textContent = percent(probability);
  }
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
}

async function judge(photo) {
  if (!photo) return;
  latestPhoto = photo;
  const preview = byId("preview");
  URL.revokeObjectURL(preview.src);
  preview.src = URL.createObjectURL(photo);
  show("", "Judging…", photo.name);
  byId("histogram").querySelector(".score")?.remove();
  try {
    const verdict = await call("predict", { method: "POST", body: photo });
    const histogram = await call("threshold/histogram");
    if (photo !== latestPhoto) return;
    showVerdict(verdict);
    drawHistogram(byId("histogram"), histogram, verdict);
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

const [model, histogram] = await Promise.all([call("model"), call("threshold/histogram")]);
byId("model").textContent = `${model.name} · ${model.method} · on ${model.device}`;
if (!latestPhoto) {
  show("", "No photo yet", `This model knows: ${model.classes.slice(0, 50).join(", ")}${model.classes.length > 50 ? "…" : "."}`);
  drawHistogram(byId("histogram"), histogram);
}
