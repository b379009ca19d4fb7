// Draws the calibration scores, recent traffic, γ, a previewed γ and one photo's score.

import { byId, percent, short } from "./common.js";

const LEFT = 70, RIGHT = 830, TOP = 68, BOTTOM = 240;
const shown = { calibration: null, traffic: null, preview: null, verdict: null };

export function updateHistogram(parts) {
  Object.assign(shown, parts);
  if (shown.calibration) draw(byId("histogram"), shown);
}

function add(parent, tag, attributes, text) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function addMarker(svg, kind, x, y, label) {
  const group = add(svg, "g", { class: kind });
  add(group, "line", { x1: x, x2: x, y1: y + 5, y2: BOTTOM });
  add(group, "text", { x, y }, label);
}

function ticks(low, high) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function draw(svg, { calibration: { edges, counts, threshold }, traffic, preview, verdict }) {
  const span = edges.at(-1) - edges[0];
  // A far-off score is pinned to the edge, or it would squeeze the bars into a line.
  const pin = (score) => Math.min(Math.max(score, edges[0] - span), edges.at(-1) + span);
  const scores = [edges[0], edges.at(-1), pin(threshold), pin(verdict?.ood_score ?? threshold)];
  const low = Math.min(...scores) - span * 0.03, high = Math.max(...scores) + span * 0.03;
  const x = (score) => LEFT + ((pin(score) - low) / (high - low)) * (RIGHT - LEFT);

  const total = counts.reduce((sum, count) => sum + count), shares = counts.map((count) => count / total);
  // A handful of images would tower over the bars, so their line is drawn smaller.
  const recent = traffic?.images ? traffic.counts.map((count) => count / Math.max(traffic.images, 50)) : [];
  const tallest = Math.max(...shares, ...recent), y = (share) => BOTTOM - (share / tallest) * (BOTTOM - TOP);

  svg.replaceChildren();
  add(svg, "rect", { class: "reject-zone", x: x(threshold), y: TOP, width: RIGHT - x(threshold), height: BOTTOM - TOP });
  shares.forEach((share, bin) => {
    const width = (x(edges[bin + 1]) - x(edges[bin])) * 0.92;
    add(svg, "rect", { class: "bar", x: x(edges[bin]), y: y(share), width, height: BOTTOM - y(share) });
  });
  const steps = recent.map((share, bin) => `V${y(share)}H${x(edges[bin + 1])}`).join("");
  if (steps) add(svg, "path", { class: "traffic", d: `M${x(edges[0])} ${BOTTOM}${steps}V${BOTTOM}` });
  if (traffic?.above) {
    const label = `${percent(traffic.above / traffic.images)} above all bars →`;
    add(svg, "text", { class: "beyond rejected", x: RIGHT - 6, y: TOP + 20 }, label);
  }
  for (const tick of ticks(low, high)) add(svg, "text", { class: "tick", x: x(tick), y: BOTTOM + 20 }, short(tick));
  addMarker(svg, "gamma", x(threshold), 58, `γ = ${short(threshold)}`);
  if (preview) addMarker(svg, "preview", x(preview.threshold), 37, `preview ${short(preview.threshold)}`);
  if (verdict) {
    const score = verdict.ood_score, pinned = pin(score) === score ? "" : " (off scale)";
    addMarker(svg, `score ${verdict.rejected ? "rejected" : "accepted"}`, x(score), 16, `${short(score)}${pinned}`);
  }
}
