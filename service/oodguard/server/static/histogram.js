// Draws the calibration scores, γ and one photo's score into an SVG.

const LEFT = 70, RIGHT = 830, TOP = 48, BOTTOM = 220;

export const short = (number) => String(Number(number.toPrecision(4)));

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

export function drawHistogram(svg, { edges, counts, threshold }, verdict) {
  const span = edges.at(-1) - edges[0];
  // A far-off score is pinned to the edge, or it would squeeze the bars into a line.
  const pin = (score) => Math.min(Math.max(score, edges[0] - span), edges.at(-1) + span);
  const gamma = verdict?.threshold ?? threshold;
  const shown = [edges[0], edges.at(-1), pin(gamma), pin(verdict?.ood_score ?? gamma)];
  const low = Math.min(...shown) - span * 0.03, high = Math.max(...shown) + span * 0.03;
  const x = (score) => LEFT + ((pin(score) - low) / (high - low)) * (RIGHT - LEFT);

  svg.replaceChildren();
  add(svg, "rect", { class: "reject-zone", x: x(gamma), y: TOP, width: RIGHT - x(gamma), height: BOTTOM - TOP });
  const tallest = Math.max(...counts);
  counts.forEach((count, bin) => {
    const height = (count / tallest) * (BOTTOM - TOP), width = (x(edges[bin + 1]) - x(edges[bin])) * 0.92;
    add(svg, "rect", { class: "bar", x: x(edges[bin]), y: BOTTOM - height, width, height });
  });
  for (const tick of ticks(low, high)) add(svg, "text", { class: "tick", x: x(tick), y: BOTTOM + 20 }, short(tick));
  addMarker(svg, "gamma", x(gamma), 38, `γ = ${short(gamma)}`);
  if (verdict) {
    const score = verdict.ood_score, pinned = pin(score) === score ? "" : " (off scale)";
    addMarker(svg, `score ${verdict.rejected ? "rejected" : "accepted"}`, x(score), 16, `${short(score)}${pinned}`);
  }
}
