// Starts the panels, and names the model in service.

import { byId, element, write } from "./common.js";
import "./history.js";
import { live, onUpdate, poll, refresh } from "./live.js";
import "./photo.js";
import "./review.js";
import "./threshold.js";
import "./traffic.js";

onUpdate(({ newModel }) => {
  if (!newModel) return;
  const { name, method, device, classes } = live.model;
  write("model", `Serving ${name} on ${device.toUpperCase()}, with the detector ${method}`);
  byId("known").replaceChildren(...classes.map((label) => element("li", {}, label)));
});

document.onvisibilitychange = () => document.hidden || refresh();
poll();
