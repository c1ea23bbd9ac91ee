// What pages are made of. Text only ever becomes a text node, so markup in it stays text.

import { query } from "./api.js";
import { count, relative, visible } from "./format.js";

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
export const runLink = (workspace, id, text = id) => link(text, "run", { workspace, id });

export const heading = (title, about, ...actions) =>
  el("div.heading", el("div", el("h1", title), el("p", about)), el("div.actions", actions));

export const card = (title, note, ...content) =>
  el("section.card", title && el("header", el("h2", title), note && el("small", note)), content);

export const empty = (title, advice) => el("div.empty", el("h2", title), el("p", advice));
export const notice = (tone, title, ...text) => el(`div.notice.lines.${tone}`, el("strong", title), text);
export const badge = (tone, text) => el(`span.badge.${tone}`, text);
export const json = (value) => el("pre", { tabindex: 0 }, JSON.stringify(value, null, 2));

export const when = (moment) =>
  moment && el("time", { datetime: moment, title: new Date(moment).toLocaleString() }, relative(moment));

export const STATUSES = {
  NOT_STARTED: ["warn", "Held"],
  ENQUEUED: ["busy", "Enqueued"],
  RUNNING: ["busy", "Running"],
  WAITING: ["idle", "Waiting"],
  COMPLETED: ["good", "Completed"],
  FAILED: ["bad", "Failed"],
  CANCELLED: ["plain", "Cancelled"],
};
export const status = (name) => badge(...(STATUSES[name] ?? ["plain", name]));

/** A count that is dim at zero, and otherwise leads to what it counts. */
export function figure(value, page, parameters, text = count(value)) {
  if (!value) return el("span.muted", text);
  return page ? link(text, page, parameters) : text;
}

export const tile = (name, value, note, tone = "") =>
  el("div.card", el("dt", name), el("dd", el(`b.${tone}`, value), el("small", note)));

export const facts = (pairs) =>
  el("dl.card.facts", Object.entries(pairs).map(([name, value]) => value && el("div", el("dt", name), el("dd", value))));

export const field = (name, control, hint) => el("label", name, control, hint && el("small", hint));

export const choice = (name, options, chosen) =>
  el("select", { name }, options.map(([value, text]) => el("option", { value, selected: value === chosen }, text)));

/** Each column is [title, cell(row), classes]. On a narrow screen every row becomes a block of labelled values. */
export function table(columns, rows) {
  const title = ([name, , kind = ""]) =>
    el(`th.${kind}`, { scope: "col" }, kind.includes("controls") ? el("span.unseen", name) : name);
  const cells = (row) => columns.map(([name, cell, kind = ""]) => el(`td.${kind}`, { "data-label": name }, cell(row)));
  return el("table", el("thead", el("tr", columns.map(title))), el("tbody", rows.map((row) => el("tr", cells(row)))));
}

export function pager(page, parameters, next) {
  const first = parameters.cursor && link("← First page", page, { ...parameters, cursor: null });
  const more = next && link("Next page →", page, { ...parameters, cursor: next });
  return (first || more) && el("nav.heading", { "aria-label": "Paging" }, el("span", first), el("span", more));
}

/** A form whose fields become the page's parameters. */
export function filters(page, fields, destination = (values) => href(page, values)) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = destination(Object.fromEntries(new FormData(event.target)));
  };
  return el("form.filters", { role: "search", onsubmit }, fields, el("div", el("button.primary", "Apply")));
}
