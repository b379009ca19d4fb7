// Calling the server and building elements. Names reach the page as text only.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${(share * 100).toFixed(1)}%`;
export const short = (number) => String(Number(number.toPrecision(4)));
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

export function say(id, text, className = "note") {
  Object.assign(byId(id), { className, textContent: text });
}

// Wraps an event handler so that its failure is shown in the element `id`.
export const reporting = (id, handler) => async (event) => {
  event?.preventDefault();
  try {
    await handler(event);
  } catch (error) {
    say(id, error.message, "note failed");
  }
};

export async function request(path, options) {
  // The token stays in its field: it is never stored, and never part of an address.
  const token = byId("token").value.trim();
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.ok) return response;
  if (response.status === 401 && !token) throw new Error("This needs the token: enter it at the top of the page.");
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.error ?? `The server answered ${response.status}.`);
}

export const call = async (path, options) => (await request(path, options)).json();
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });
