// Calls to the HTTP API, and the key that they carry.

const KEY = "headrace.key";

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Session storage ends with the tab, and unlike a cookie it never travels with another site's request.
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

// A browser folds "." and ".." away, so the API takes them with a comma.
const segment = (name) => (name === "." || name === ".." ? `${name},` : encodeURIComponent(name));

/** A template tag that escapes each name as one segment. */
export const path = (parts, ...names) => String.raw(parts, ...names.map(segment));

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (target, parameters = {}) => request("GET", target + query(parameters));

/** `body` is an object, or JSON text that must arrive as it was typed. */
export const post = (target, body = {}, method = "POST") =>
  request(method, target, typeof body === "string" ? body : JSON.stringify(body));

async function request(method, target, body) {
  const headers = {};
  if (body) headers["content-type"] = "application/json";
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  let response, text;
  try {
    response = await fetch(`api/v1${target}`, { method, headers, body, signal: AbortSignal.timeout(30_000) });
    text = await response.text();
  } catch {
    throw new Problem(0, "The server is not answering. Check that headrace serve is running.");
  }
  if (response.ok) return JSON.parse(text, keepDigits);
  const explained = response.headers.get("content-type") === "application/problem+json";
  throw new Problem(response.status, explained ? JSON.parse(text).detail : `The server answered ${response.status}.`);
}

// A number that JavaScript would round, such as a 64-bit id in a payload, is shown as it was written.
function keepDigits(_, value, context) {
  const rounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return rounded && context ? JSON.rawJSON(context.source) : value;
}
