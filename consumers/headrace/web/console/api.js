// Calls to the HTTP API, and the key that they carry.

import { parse } from "./json.js";

const KEY = "headrace.key";
const READ_MS = 30_000;
const SEARCH_MS = 3000;
// A change of many runs answers when it has dealt with all of them.
const CHANGE_MS = 120_000;

/** A failed request. It is `unsure` if it was a change that may have taken effect all the same. */
class Problem extends Error {
  constructor(status, detail, unsure) {
    super(detail);
    Object.assign(this, { status, unsure });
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

/** The path of a list in one workspace, or with none in all of them. */
export const within = (workspace, list) => (workspace ? path`/workspaces/${workspace}` : "") + list;

/** A list is written as the same parameter several times. */
export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const given = pairs.filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (target, parameters = {}) => request("GET", target + query(parameters));

/** A page of a list. A filter may leave pages empty, so this goes on until one has rows, or for a few seconds. */
export async function firstRows(target, parameters) {
  const until = Date.now() + SEARCH_MS;
  let page = await get(target, parameters);
  while (!page.items.length && page.cursor && Date.now() < until) page = await get(target, { ...parameters, cursor: page.cursor });
  return page;
}

/** `body` is an object, or JSON text that must arrive as it was typed. A change is made once for each `id`. */
export const send = (method, target, body = {}, id = undefined) =>
  request(method, target, typeof body === "string" ? body : JSON.stringify(body), id);

export const post = (target, body, id) => send("POST", target, body, id);

export const YAML = "application/yaml";
export const sendYaml = (method, target, text) => request(method, target, text, undefined, YAML);

/** A question that has a body, and changes nothing. */
export const ask = (target, text, type = undefined) => request("POST", target, text, undefined, type, false);

const credentials = () => (key.get() ? { authorization: `Bearer ${key.get()}` } : {});

/** Whatever breaks the connection is one problem. */
async function connected(asking, changes = false) {
  try {
    return await asking;
  } catch {
    throw new Problem(0, "The server is not answering. Check that headrace serve is running.", changes);
  }
}

/** A successful response, with its body unread. */
async function answered(target, options, changes = false) {
  const response = await connected(fetch(`api/v1${target}`, { ...options, headers: { ...options.headers, ...credentials() } }), changes);
  if (response.ok) return response;
  const text = await connected(response.text(), changes);
  const explained = response.headers.get("content-type") === "application/problem+json";
  const { code, detail } = explained ? JSON.parse(text) : { detail: `The server answered ${response.status}.` };
  throw new Problem(response.status, detail, changes && response.status >= 500 && code !== "BUSY");
}

async function request(method, target, body, id, type = "application/json", changes = method !== "GET") {
  const headers = {};
  if (body !== undefined) headers["content-type"] = type;
  if (id) headers["idempotency-key"] = id;
  const signal = AbortSignal.timeout(changes ? CHANGE_MS : READ_MS);
  const response = await answered(target, { method, headers, body, signal }, changes);
  return response.status === 204 ? null : parse(await connected(response.text(), changes));
}

/** Saves an answer as a file. A plain link could not carry the key. */
export async function download(target, name) {
  const href = URL.createObjectURL(await connected((await answered(target, {})).blob()));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), READ_MS);
}

/** Calls `take(kind, data)` with "open" and then each server-sent event, until the answer ends. EventSource sends no key. */
export async function events(target, after, signal, take) {
  const response = await answered(target + query({ after }), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  take("open");
  let [rest, kind] = ["", "message"];
  for (let read; !(read = await connected(reader.read())).done && !signal.aborted; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) kind = line.slice("event: ".length);
      // The server writes an event's data last, on one line.
      if (line.startsWith("data: ")) take(kind, parse(line.slice("data: ".length)));
      if (!line) kind = "message";
    }
  }
}
