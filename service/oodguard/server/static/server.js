// Calling the server. Every failure becomes a Problem in plain words.

import { Problem } from "./common.js";
import { SECRET_NAMES, askFor, secretFor } from "./credentials.js";

const READ_SECONDS = 6, CHANGE_SECONDS = 40;
const MAY_HAVE_LANDED = " The change may have been made all the same: check before you repeat it.";

async function send(path, { method = "GET", body, secret, seconds, as = "json", changes = false }) {
  const headers = secret ? { Authorization: `Bearer ${secret}` } : {};
  const doubt = changes ? MAY_HAVE_LANDED : "", signal = AbortSignal.timeout(seconds * 1000);
  let response, content;
  try {
    response = await fetch(path, { method, body, headers, signal, cache: "no-store" });
    content = await (response.ok && as === "blob" ? response.blob() : response.text());
  } catch {
    throw new Problem((signal.aborted ? `The server has not answered for ${seconds} seconds.` : "The server cannot be reached.") + doubt);
  }
  if (content instanceof Blob) return content;
  const answer = parsed(content), { ok, status } = response;
  if (ok && answer) return answer;
  if (typeof answer?.error === "string") throw Object.assign(new Problem(answer.error, status), { code: answer.code });
  throw new Problem(`A proxy answered in the server's place (HTTP ${status}).${doubt}`);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// `needs` is "token" or "key". A refusal asks the user for it and tries again, unless the user
// did not start this request: it is then `unprompted`.
export async function call(path, { needs, unprompted = false, seconds = READ_SECONDS, ...options } = {}) {
  for (;;) {
    const secret = needs && secretFor(needs);
    try {
      return await send(path, { ...options, seconds, secret });
    } catch (error) {
      if (error.status !== 401 || !needs) throw error;
      if (unprompted || !(await askFor(needs, Boolean(secret)))) throw new Problem(`This needs the ${SECRET_NAMES[needs]}.`, 401);
    }
  }
}

export const admin = (path, options) => call(path, { needs: "token", seconds: CHANGE_SECONDS, ...options });
export const post = (path, body) => admin(path, { method: "POST", body: JSON.stringify(body), changes: !body.dry_run });
