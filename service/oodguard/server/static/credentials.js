// The admin token and the API key. They stay in memory: never stored, and never in an address.

import { byId, report, write } from "./common.js";

export const SECRET_NAMES = { token: "admin token", key: "API key" };
const HEADER_TEXT = /^[ -~]+$/;
const secrets = { token: null, key: null };
let asking;

// The admin token does for the key.
export const secretFor = (kind) => secrets[kind] ?? secrets.token;

function keep(kind, secret) {
  secrets[kind] = secret;
  write("sign-in", secrets.token ? "Forget admin token" : "Enter admin token");
}

// Resolves to whether the user gave one. Requests that need it at the same time share the dialog.
export function askFor(kind, wasRefused) {
  return (asking ??= new Promise((resolve) => {
    const dialog = byId("credentials"), field = byId("token");
    keep(kind, null);
    write("secret-title", `Enter the ${SECRET_NAMES[kind]}`);
    for (const each of Object.keys(secrets)) byId(`where-${each}`).hidden = each !== kind;
    byId("secret-form").onsubmit = (event) => {
      event.preventDefault();
      const given = field.value.trim();
      if (HEADER_TEXT.test(given)) {
        keep(kind, given);
        dialog.close();
      } else {
        report("secret-status", `The ${SECRET_NAMES[kind]} is plain ASCII. Look for curly quotes or other stray characters.`, "failed");
      }
    };
    dialog.onclose = () => {
      [field.value, asking] = ["", null];
      resolve(secrets[kind] !== null);
    };
    dialog.showModal();
    report("secret-status", wasRefused ? `That is not this server's ${SECRET_NAMES[kind]}.` : "", "failed");
  }));
}

byId("sign-in").onclick = () => (secrets.token ? keep("token", null) : askFor("token", false));
