// What pages are made of. Text only ever becomes a text node, so markup in it stays text.

import { query } from "./api.js";
import { count, named, relative, visible } from "./format.js";
import { keepsDigits, textOf } from "./json.js";

/** An element from "tag.class", optional attributes, and children. Children that are false or null are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(/[. ]/);
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value !== null && value !== undefined) node.setAttribute(name, value);
  }
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  const lines = tag === "pre" || classes.includes("lines");
  node.append(...shown.map((child) => (child instanceof Node ? child : visible(child, lines))));
  return node;
}

export const href = (page, parameters = {}) => `#/${page}${query(parameters)}`;
export const link = (text, page, parameters) => el("a", { href: href(page, parameters) }, text);
export const runLink = (workspace, id, text = named(id)) => link(text, "run", { workspace, id });

export const heading = (title, about, ...actions) =>
  el("div.heading", el("div", el("h1", title), el("p", about)), el("div.actions", actions));

export const card = (title, note, ...content) =>
  el("section.card", { "data-key": title }, title && el("header", el("h2", title), note && el("small", note)), content);

export const empty = (title, advice) => el("div.empty", el("h2", title), el("p", advice));
export const notice = (tone, title, ...text) => el(`div.notice.lines.${tone}`, el("strong", title), text);
export const warnings = (answer) => answer.warnings?.map((text) => notice("warn", text));
export const badge = (tone, text) => el(`span.badge.${tone}`, text);
export const block = (text) => el("pre", { tabindex: 0 }, text);
export const folded = (summary, ...content) => el("details", el("summary", summary), content);

/** A payload, which is the member `name` of a part of an answer. */
export function json(holder, name) {
  const text = textOf(holder, name, 2);
  return [block(text), !keepsDigits && /[\d.]{16}/.test(text) && el("small", "This browser may have rounded long numbers.")];
}

export const when = (moment) =>
  moment && el("time", { datetime: moment, title: new Date(moment).toLocaleString() }, relative(moment));

export const commas = (parts) => parts.map((part, index) => [index > 0 && ", ", part]);

export const STATUSES = {
  NOT_STARTED: ["warn", "Held"],
  ENQUEUED: ["busy", "Enqueued"],
  RUNNING: ["busy", "Running"],
  WAITING: ["idle", "Waiting"],
  COMPLETED: ["good", "Completed"],
  FAILED: ["bad", "Failed"],
  CANCELLED: ["plain", "Cancelled"],
  MERGED: ["plain", "Merged"],
};
// A start that waits for others to join it is stored like a held one, but nothing holds it back.
export const GROUPED = { debounce: ["idle", "Debouncing"], batch: ["idle", "Batching"], ungrouped: ["idle", "Pending"] };

/** A run's tone and the word for its status. */
export const standing = ({ status, reason }) => (status === "NOT_STARTED" && GROUPED[reason]) || STATUSES[status] || ["plain", status];
export const status = (run) => badge(...standing(run));

/** A count that is dim at zero, and otherwise leads to what it counts. */
export function figure(value, page, parameters, text = count(value)) {
  if (!value) return el("span.muted", text);
  return page ? link(text, page, parameters) : text;
}

export const tile = (name, value, note, tone = "") =>
  el("div.card", { "data-key": name }, el("dt", name), el("dd", el(`b.${tone}`, value), el("small", note)));

export function facts(pairs) {
  const fact = ([name, value]) => value && el("div", { "data-key": name }, el("dt", name), el("dd", value));
  return el("dl.card.facts", Object.entries(pairs).map(fact));
}

export const field = (name, control, hint) => el("label", name, control, hint && el("small", hint));

/** A box for a name. A phone must not capitalise or correct it. */
export const input = (name, value, attributes = {}) =>
  el("input", { name, value, spellcheck: "false", autocapitalize: "none", autocomplete: "off", ...attributes });

/** A form's values, with no spaces around what was typed. A name that the console put in a box stays exact. */
export function typed(form) {
  const value = (control) => (control.value === control.defaultValue ? control.value : control.value.trim());
  return Object.fromEntries([...form.elements].filter((each) => each.name).map((each) => [each.name, value(each)]));
}

export const choice = (name, options, chosen) =>
  el("select", { name }, options.map(([value, text]) => el("option", { value, selected: value === chosen }, text)));

/** Each column is [title, cell(row), classes]. On a narrow screen every row becomes a block of labelled values. */
export function table(columns, rows, keyOf) {
  const title = ([name, , kind = ""]) =>
    el(`th.${kind}`, { scope: "col" }, kind.includes("controls") ? el("span.unseen", name) : name);
  const cells = (row) => columns.map(([name, cell, kind = ""]) => el(`td.${kind}`, { "data-label": name }, cell(row)));
  const line = (row) => el("tr", { "data-key": JSON.stringify(keyOf(row)) }, cells(row));
  return el("table", el("thead", el("tr", columns.map(title))), el("tbody", rows.map(line)));
}

/** What to show in place of a filtered list that has no rows. With a cursor, the search has not reached the end. */
export const noMatch = (things, page, { cursor }) =>
  cursor
    ? empty(`No ${things} match so far`, "Older ones may. The next page goes on with the search.")
    : empty(`No ${things} match`, link("Clear the filters", page));

export function pager(page, parameters, next) {
  const first = parameters.cursor && link("← First page", page, { ...parameters, cursor: null });
  const more = next && link("Next page →", page, { ...parameters, cursor: next });
  return (first || more) && el("nav.heading", { "aria-label": "Paging" }, el("span", first), el("span", more));
}

/** A form whose fields become the page's parameters. */
export function filters(page, fields, destination = (values) => href(page, values)) {
  const onsubmit = (event) => {
    event.preventDefault();
    const before = location.href;
    location.hash = destination(typed(event.target));
    if (location.href === before) dispatchEvent(new HashChangeEvent("hashchange"));
  };
  return el("form.filters", { role: "search", onsubmit }, fields, el("div", el("button.primary", "Apply")));
}
