// Runs' tags: as links, and as filters. An address has each as `name:value`, like the API.

import { named } from "./format.js";
import { el, href } from "./parts.js";

/** A name holds neither `=` nor `:`, so the first of them ends it. */
export const splitTag = (text) => text.match(/([^=:]*)[=:]?(.*)/s).slice(1);

export const tagText = ([name, value]) => `${named(name)}=${named(value)}`;

/** The parameters of the list of runs, narrowed to this tag. */
export function withTag(parameters, [name, value]) {
  const others = (parameters.tag ?? []).filter((each) => splitTag(each)[0] !== name);
  return { ...parameters, tag: [...others, `${name}:${value}`], id: null, cursor: null };
}

export function tagLinks(tags, parameters) {
  const one = (tag) => el("a.tag", { href: href("runs", withTag(parameters, tag)) }, tagText(tag));
  return Object.keys(tags).length > 0 && el("div.tags", Object.entries(tags).map(one));
}

/** The tags that the list is filtered by. Each is a link that takes it away. */
export function chosenTags(parameters) {
  function one(tag) {
    const [text, rest] = [tagText(splitTag(tag)), parameters.tag.filter((each) => each !== tag)];
    const attributes = { href: href("runs", { ...parameters, tag: rest, cursor: null }), "aria-label": `Remove the filter ${text}` };
    return el("a.tag.chosen", attributes, text, " ×");
  }
  return parameters.tag && el("div.tags", parameters.tag.map(one));
}
