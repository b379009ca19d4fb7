// The threshold's revisions, any of which can be restored.

import { action, byId, counted, element, explain, percent, row, short, when, write } from "./common.js";
import { changeThreshold, live, onUpdate } from "./live.js";
import { call } from "./server.js";

const STATUS = "history-status", FIRST_SHOWN = 50, SECONDS = 30;
const SOURCES = { bundle: "the model's own", "reject rate": "from a rate", "max error": "a new bound on errors", images: "from uploaded photos", "review sample": "from the random sample", lesson: "a new lesson" };
let wantsAll = false, shownVersion = null, loading = false;

function revisionRow({ revision, source, created_at, threshold, reject_rate }) {
  const onclick = action(STATUS, () => changeThreshold(STATUS, "threshold/rollback", { revision }));
  return row(
    element("span", {}, `${revision} · ${SOURCES[source] ?? source}`, element("small", {}, when(created_at))),
    short(threshold),
    percent(reject_rate),
    revision === live.threshold.revision ? element("b", { className: "accepted" }, "live") : element("button", { onclick }, "Restore"),
  );
}

async function load() {
  const { version } = live;
  const { revisions } = await call(`threshold/history${wantsAll ? "" : `?last=${FIRST_SHOWN}`}`, { seconds: SECONDS });
  if (version !== live.version) return load();
  const older = revisions[0].revision - 1;
  byId("history").replaceChildren(...revisions.reverse().map(revisionRow));
  byId("older").hidden = !older;
  write("older", `Show ${counted(older, "older revision")}`);
  shownVersion = version;
}

// The history needs the state store, which can be down while all else works. Each poll retries.
onUpdate(async () => {
  if (shownVersion === live.version || loading) return;
  loading = true;
  await load().catch((error) => {
    const cell = element("td", { colSpan: 4, className: "failed" }, `The history cannot be read. ${explain(error)}`);
    byId("history").replaceChildren(element("tr", {}, cell));
    shownVersion = null;
  });
  loading = false;
});

byId("older").onclick = action(STATUS, () => {
  wantsAll = true;
  return load();
});
