// What the server is serving and seeing, kept up to date for the panels.

import { Problem, explain, report, short, write } from "./common.js";
import { call, post } from "./server.js";

const POLL_MILLISECONDS = 2000, REPLICA_LAG_MILLISECONDS = 2500;
const listeners = [], announced = new Map(); // a status element's id -> the version it announces
let ownChange = { until: 0 }, started = 0, shown = 0;

// `version` changes with the model and with its threshold's revision.
export const live = { model: null, threshold: null, calibration: null, traffic: null, version: null };
export const versionOf = (digest, revision) => `${digest}/${revision}`;

// The listener is told what is new since its last call: `{ newModel, newVersion }`.
export const onUpdate = (listener) => listeners.push(listener);

async function read() {
  const traffic = await call("traffic"), { digest, threshold } = traffic;
  const version = versionOf(digest, threshold.revision);
  const model = digest === live.model?.digest ? live.model : await call("model");
  const calibration = version === live.version ? live.calibration : await call("threshold/histogram");
  // Behind a load balancer, the answers can come from a replica that is a moment behind.
  const agree = model.digest === digest && calibration.revision === threshold.revision && calibration.threshold === threshold.threshold;
  const lags = Date.now() < ownChange.until && digest === ownChange.digest && threshold.revision < ownChange.revision;
  if (!agree || lags) throw new Problem("The replicas do not yet agree on the model and its threshold.", 409);
  return { model, threshold, calibration, traffic, version };
}

async function readAgreed() {
  for (const deadline = Date.now() + REPLICA_LAG_MILLISECONDS; ; ) {
    try {
      return await read();
    } catch (error) {
      if (error.status !== 409 || Date.now() > deadline) throw error;
      await new Promise((resolve) => setTimeout(resolve, 200));
    }
  }
}

function show(state) {
  const news = { newModel: state.model.digest !== live.model?.digest, newVersion: state.version !== live.version };
  Object.assign(live, state);
  for (const [id, version] of announced) {
    if (version === live.version) continue;
    announced.delete(id);
    if (document.querySelector(`#${id}.accepted`)) report(id, "");
  }
  for (const listener of listeners) listener(news);
}

export async function refresh() {
  const turn = ++started;
  try {
    const state = await readAgreed();
    if (turn < shown) return; // a later refresh has overtaken this one
    shown = turn;
    show(state);
    write("offline", "");
  } catch (error) {
    if (turn > shown) write("offline", `These figures are not live. ${explain(error)}`);
  }
}

export async function poll() {
  if (!document.hidden || !live.model) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

// Changes the threshold unless it has moved from `revision`, and says so in the element
// `statusId` for as long as the change is live.
export const changeThreshold = (statusId, path, body, revision) =>
  change(statusId, (expected_revision) => post(path, { ...body, expected_revision }), revision);

// The same for any request that makes a revision. `send` is given the revision to expect.
export async function change(statusId, send, revision = live.threshold.revision) {
  const { digest } = live.model;
  await refresh();
  if (live.model.digest !== digest) throw new Problem("Nothing was changed: another model has been swapped in.");
  const answer = await send(revision).catch(async (error) => {
    if (error.status !== 409) throw error;
    await refresh();
    throw live.threshold.revision === revision ? error
      : new Problem("Nothing was changed: someone else has just changed the threshold. Look at it, and try again.");
  });
  ownChange = { digest, revision: answer.revision, until: Date.now() + REPLICA_LAG_MILLISECONDS };
  await refresh();
  if (live.model.digest !== digest || live.threshold.revision > answer.revision) {
    throw new Problem(`Revision ${answer.revision} was made, but another change has already replaced it.`);
  }
  announced.set(statusId, versionOf(digest, answer.revision));
  report(statusId, `Revision ${answer.revision} is live: the threshold is ${short(answer.threshold)}.`, "accepted");
}
