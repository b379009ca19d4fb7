// Draws the calibration scores above recent traffic's, with the threshold, a preview and a photo.

import { byId, counted, element, percent, short } from "./common.js";
import { live, onUpdate } from "./live.js";

// In CSS pixels: the chart is redrawn at each width, so that its text keeps its size.
const MARGIN = 14, TOP = 24, ROW = 78, GAP = 10, BOTTOM = TOP + 2 * ROW + GAP, LABEL_HALF_WIDTH = 62, TICK_SPACING = 55;
// How far the axis may reach past the calibration scores, as a multiple of their range.
const REACH = 1;
// A lone image should not look like a peak.
const LEAST_TALLEST = 5;
const svg = byId("histogram"), marks = { preview: null, verdict: null };

export function markHistogram(parts) {
  Object.assign(marks, parts);
  draw();
}

function add(parent, tag, attributes, text = "") {
  const made = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Spans the calibration scores and `scores`, with a bin's width to spare at each end. Scores that
// lie very far off are pinned to `low` or `high`, or they would squeeze the bars into a line.
function axisFor({ edges }, scores) {
  const first = edges[0], last = edges.at(-1), step = edges[1] - first, reach = (last - first) * REACH;
  const low = clamp(Math.min(...scores), first - reach, first), high = clamp(Math.max(...scores), last, last + reach);
  const width = svg.clientWidth - 2 * MARGIN, scale = width / (high - low + 2 * step);
  const x = (score) => MARGIN + (clamp(score, low, high) - low + step) * scale;
  return { low, high, width, x, binWidth: step * scale };
}

function drawBar(kind, x, binWidth, floor, share) {
  // Even one image gets a bar that can be seen.
  const height = share && Math.max(share * ROW, 2);
  add(svg, "rect", { class: kind, x, y: floor - height, width: binWidth * 0.88, height });
}

function drawCalibration({ x, binWidth }, { edges, counts }) {
  const tallest = Math.max(...counts);
  counts.forEach((count, bin) => drawBar("bar", x(edges[bin]), binWidth, TOP + ROW, count / tallest));
}

// These bins are counted from the threshold, so that each is wholly accepted or wholly rejected.
function drawTraffic({ x, binWidth }, scores, threshold) {
  const bins = Map.groupBy(scores, (score) => {
    const bin = Math.floor((x(score) - x(threshold)) / binWidth);
    return score >= threshold ? bin : Math.min(bin, -1);
  });
  const tallest = Math.max(LEAST_TALLEST, ...[...bins.values()].map(({ length }) => length));
  for (const [bin, { length }] of bins) {
    drawBar(bin < 0 ? "traffic" : "traffic rejected", x(threshold) + bin * binWidth, binWidth, BOTTOM, length / tallest);
  }
}

function drawAxis({ low, high, width, x }) {
  for (const y of [TOP + ROW, BOTTOM]) add(svg, "line", { class: "axis", x1: MARGIN, x2: MARGIN + width, y1: y + 1, y2: y + 1 });
  const rough = ((high - low) * TICK_SPACING) / width, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  for (let index = Math.ceil(low / step); index * step <= high; index++) {
    add(svg, "text", { class: "tick", x: x(index * step), y: BOTTOM + 18 }, short(index * step, 6));
  }
}

function drawMarker(kind, x) {
  const group = add(svg, "g", { class: kind });
  add(group, "line", { x1: x, x2: x, y1: TOP - 4, y2: BOTTOM });
  return group;
}

function showLegend({ low, high }, { n }, scores) {
  const { verdict } = marks, offScale = (score) => (score < low || score > high ? " (off the scale)" : "");
  const beyond = (which, side, edge, { length }) =>
    length && ["beyond", `The ${which} bar includes the ${percent(length / scores.length)} of traffic that scores ${side} ${short(edge)}`];
  const entries = [
    ["calibration", `${counted(n, "familiar photo")} (calibration)`],
    ["recent", scores.length ? "Recent traffic" : "No traffic yet"],
    verdict && [`score ${verdictClass(verdict)}`, `This photo: ${short(verdict.ood_score)}${offScale(verdict.ood_score)}`],
    beyond("first", "below", low, scores.filter((score) => score < low)),
    beyond("last", "above", high, scores.filter((score) => score > high)),
  ];
  byId("legend").replaceChildren(...entries.filter(Boolean).map(([className, text]) => element("li", { className }, text)));
}

const verdictClass = ({ rejected }) => (rejected ? "rejected" : "accepted");

function draw() {
  if (!live.model || svg.clientWidth <= 2 * MARGIN) return;
  const { calibration, traffic: { scores }, threshold: { threshold } } = live, { preview, verdict } = marks;
  const axis = axisFor(calibration, [...scores, threshold, verdict?.ood_score ?? threshold]), at = axis.x(threshold);
  svg.replaceChildren();
  add(svg, "rect", { class: "reject-zone", x: at, y: TOP - 4, width: MARGIN + axis.width - at, height: BOTTOM - TOP + 4 });
  drawAxis(axis);
  drawCalibration(axis, calibration);
  drawTraffic(axis, scores, threshold);
  // Only the threshold is labelled in the chart, above every line, so that none crosses a text.
  const x = clamp(at, LABEL_HALF_WIDTH, svg.clientWidth - LABEL_HALF_WIDTH);
  add(drawMarker("gamma", at), "text", { x, y: TOP - 10 }, `Threshold ${short(threshold)}`);
  if (preview) drawMarker("preview", axis.x(preview.threshold));
  if (verdict) drawMarker(`score ${verdictClass(verdict)}`, axis.x(verdict.ood_score));
  showLegend(axis, live.threshold, scores);
}

onUpdate(draw);
new ResizeObserver(draw).observe(svg);
