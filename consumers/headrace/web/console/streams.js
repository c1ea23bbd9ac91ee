// A run's streams, live. One is read at a time, since a browser has only six connections to a server.

import { events, path } from "./api.js";
import { count, named, plural, shortened, visible } from "./format.js";
import { textOf } from "./json.js";
import { block, card, el } from "./parts.js";

const KEPT_CHUNKS = 5000;
const KEPT_CHARACTERS = 100_000;
const CHUNK_CHARACTERS = 20_000;
const PAINT_MS = 50;
const RETRY_MS = 1000;
const NAMES_SHOWN = 50;

/** Text runs on. Any other value takes a line. */
function shown(chunk) {
  if (typeof chunk.value === "string") return shortened(chunk.value, CHUNK_CHARACTERS);
  if (chunk.base64 === undefined) return `${shortened(textOf(chunk, "value"), CHUNK_CHARACTERS)}\n`;
  return `(${plural(Math.floor((chunk.base64.replace(/=+$/, "").length * 3) / 4), "byte")})\n`;
}

/** The end of one stream. A refresh of the page leaves what is in it alone. */
class LiveStream extends HTMLElement {
  #text = block("");
  #note = el("small");
  #chunks = [];
  #characters = 0;
  #trimmed = false;
  #resets = 0;
  #state = "Connecting…";
  #ended = false;
  #after;
  #reading;
  #painting;

  connectedCallback() {
    this.replaceChildren(this.#text, this.#note);
    document.addEventListener("visibilitychange", this.#follow);
    this.#follow();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#follow);
    this.#reading?.abort();
  }

  #follow = async () => {
    this.#reading?.abort();
    const { signal } = (this.#reading = new AbortController());
    while (!this.#ended && !document.hidden && !signal.aborted) {
      try {
        await events(this.dataset.target, this.#after, signal, (kind, data) => this.#take(kind, data));
        if (this.#state === "Live") this.#say("Reconnecting…");
      } catch (error) {
        if (signal.aborted) return;
        this.#fail(error.status, error.message);
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  };

  #fail(status, detail) {
    if (status === 401) dispatchEvent(new Event("signed-out"));
    this.#ended ||= status >= 400 && status < 500;
    this.#say(`${this.#ended ? "Stopped" : "Trying again"}: ${detail}`);
  }

  #take(kind, data) {
    this.#ended ||= kind === "end" || kind === "stopped";
    if (kind === "stopped" || kind === "interrupted") return this.#fail(data.status, data.detail);
    if (kind === "message") this.#add({ id: data.id, call: data.call, text: shown(data) });
    if (kind === "reset") this.#void(data);
    this.#after = data?.id ?? this.#after;
    this.#say(this.#ended ? "Ended" : "Live");
  }

  #add(chunk) {
    this.#chunks.push(chunk);
    this.#characters += chunk.text.length;
    while (this.#chunks.length > KEPT_CHUNKS || this.#characters > KEPT_CHARACTERS) {
      this.#remove(this.#chunks.shift());
      this.#trimmed = true;
    }
  }

  #void({ call, since }) {
    const isVoid = (chunk) => chunk.call === call && chunk.id >= since;
    for (const chunk of this.#chunks.filter(isVoid)) this.#remove(chunk);
    this.#chunks = this.#chunks.filter((chunk) => !isVoid(chunk));
    this.#resets += 1;
  }

  #remove(chunk) {
    chunk.node?.remove();
    this.#characters -= chunk.text.length;
  }

  #say(state) {
    this.#state = state;
    this.#painting ??= setTimeout(() => this.#paint(), PAINT_MS);
  }

  #paint() {
    this.#painting = undefined;
    const text = this.#text;
    const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
    const fresh = this.#chunks.filter((chunk) => !chunk.node);
    text.append(...fresh.map((chunk) => (chunk.node = new Text(visible(chunk.text, true)))));
    if (atEnd) text.scrollTop = text.scrollHeight;
    const size = this.#trimmed ? `only the last ${count(this.#chunks.length)} chunks` : plural(this.#chunks.length, "chunk");
    const resets = this.#resets > 0 && `${plural(this.#resets, "reset")}, as a step ran again`;
    this.#note.textContent = visible([this.#state, size, resets].filter(Boolean).join(" · "));
  }
}
customElements.define("live-stream", LiveStream);

/** Returns the function that makes a run's card of streams. It remembers which one was chosen. */
export function streamsCard(target) {
  let chosen;
  return (names) => {
    if (!names.length) return null;
    if (!names.includes(chosen)) chosen = names[0];
    const listed = [...new Set([chosen, ...names.slice(1 - NAMES_SHOWN)])];
    const button = (name) => {
      const onclick = () => {
        chosen = name;
        dispatchEvent(new Event("refresh"));
      };
      return el("button.small", { type: "button", "data-key": name, "aria-pressed": String(name === chosen), onclick }, named(name));
    };
    return card(
      "Streams",
      listed.length < names.length && `${count(listed.length)} of ${count(names.length)}`,
      el("div.actions.streams", names.filter((name) => listed.includes(name)).map(button)),
      el("live-stream", { "data-key": chosen, "data-target": target + path`/streams/${chosen}` }),
    );
  };
}
