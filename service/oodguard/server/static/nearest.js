// Shows the training photos that are most like an image.

import { byId, element, explain } from "./common.js";
import { admin } from "./server.js";

const RETRY_MILLISECONDS = 2000;
const latest = new Map(); // an element's id -> its latest request

export function clearNearest(id) {
  latest.delete(id);
  byId(id).replaceChildren();
}

const figure = ({ name, label, similarity, thumbnail }) =>
  element("figure", { title: name }, element("img", { src: thumbnail, alt: name }),
    element("figcaption", {}, element("span", {}, label ?? name), element("small", {}, similarity.toFixed(2))));

// Fills the element `id` with the answer of `path`, waiting for the server to finish indexing.
export async function showNearest(id, path, options) {
  const request = {}, isWanted = () => latest.get(id) === request;
  const show = (note, ...more) => isWanted() && byId(id).replaceChildren(element("p", { className: "note" }, note), ...more);
  latest.set(id, request);
  show("Looking for the nearest training photos…");
  while (isWanted()) {
    try {
      const { nearest, fitted } = await admin(path, options);
      const heading = fitted ? "Nearest training photos, with similarity (1 is identical)" : "Nearest examples. The model was fitted on none of them";
      show(nearest.length ? heading : "The nearest photos have been changed or removed since the server read them.",
        element("div", { className: "neighbours" }, ...nearest.map(figure)));
      return true;
    } catch (error) {
      show(explain(error));
      if (error.status !== 503) return false;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}
