// Building elements, wording numbers and showing messages. Names reach the page as text only.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${(share * 100).toFixed(1)}%`;
export const short = (number, digits = 4) => String(Number(number.toPrecision(digits)));
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

// Rewriting the same text would make a screen reader repeat it, and undo the user's selection.
export function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// An error whose message is written for the user.
export class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function explain(error) {
  if (error instanceof Problem) return error.message;
  reportError(error);
  return "The page ran into a fault of its own; reload it.";
}

// Shows the outcome of an action in a `.status` element, which lies beside the action's button.
export function report(id, text, kind = "") {
  Object.assign(byId(id), { className: `status ${kind}`, textContent: text });
  if (text) byId(id).scrollIntoView({ block: "nearest" });
}

const busy = new Set();

// Makes an event handler that reports its failure in the element `statusId`. Actions that share
// that element run one at a time, and a double click counts once: after a quick answer, its second
// click could land on another button.
export const action = (statusId, handler) => async (event) => {
  event.preventDefault();
  if (event.detail > 1 || busy.has(statusId)) return;
  const button = event.submitter ?? event.currentTarget;
  busy.add(statusId);
  button.ariaBusy = "true";
  report(statusId, "");
  try {
    await handler();
  } catch (error) {
    report(statusId, explain(error), "failed");
  } finally {
    busy.delete(statusId);
    button.ariaBusy = null;
  }
};

for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();

const OUTLIER_KINDS = {
  blank: "blank frames",
  noise: "noise",
  patterns: "patterns",
  left_out_classes: "lookalikes (classes left out of a trial fit)",
  outliers: "your outlier photos",
};
export const letsIn = (shares) =>
  new Intl.ListFormat("en").format(Object.entries(shares).map(([kind, share]) => `${Math.round(100 * share)}% of ${OUTLIER_KINDS[kind] ?? kind}`));
