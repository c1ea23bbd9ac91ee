// A flow as a diagram: its steps from the top down, with cases, branches and loops as frames.
// It takes any document, since the editor draws a draft that may have mistakes.

import { shortened } from "../format.js";
import { textOf } from "../json.js";
import { el, json } from "../parts.js";

// Each kind's name and colour.
const KINDS = {
  set: ["Set", "plain"],
  call: ["Call", "busy"],
  http: ["HTTP", "busy"],
  get_row: ["Get row", "accent"],
  find_rows: ["Find rows", "accent"],
  create_row: ["Create row", "accent"],
  update_row: ["Update row", "accent"],
  upsert_row: ["Upsert row", "accent"],
  delete_row: ["Delete row", "accent"],
  switch: ["Switch", "warn"],
  parallel: ["Parallel", "warn"],
  for_each: ["For each", "warn"],
  while: ["While", "warn"],
  sleep: ["Sleep", "idle"],
  form: ["Form", "idle"],
  flow: ["Sub-process", "busy"],
  stop: ["Stop", "plain"],
};
export const TRIGGERS = { row: "Row", row_date: "Row's date", cron: "Schedule", webhook: "Webhook" };
const LINE = 110;
// These are past what a flow may have.
const MOST_STEPS = 250;
const MOST_DEPTH = 10;

export const isMap = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const list = (value) => (Array.isArray(value) ? value : []);
const text = (value) => shortened(typeof value === "string" ? value : value === undefined ? "" : JSON.stringify(value), LINE);
const words = (...parts) => parts.map(text).filter(Boolean).join(" ");
export const kindOf = (step) => Object.keys(step).find((key) => Object.hasOwn(KINDS, key));

/** Each trigger as [kind, options]. */
export const triggersOf = (document) => [document.trigger].flat().filter(isMap).flatMap(Object.entries);

/** The lists of steps within a step, each as [title, steps, place]. */
function blocksOf(kind, options, place) {
  if (kind === "switch") {
    const title = (each) => (each?.when === undefined ? "otherwise" : words("when", each.when || "…"));
    return list(options).map((each, index) => [title(each), each?.steps, `${place}[${index}].steps`]);
  }
  if (!isMap(options)) return [];
  if (kind === "parallel") return Object.entries(options).map(([name, steps]) => [name, steps, `${place}.${name}`]);
  if (kind === "for_each" || kind === "while") return [["↻ each round", options.steps, `${place}.steps`]];
  return kind === "form" && options.notify ? [["notify", options.notify, `${place}.notify`]] : [];
}

/** Every step of a document, however deep. */
export function stepsOf(document) {
  const within = (step) => blocksOf(kindOf(step), step[kindOf(step)], "").flatMap(([, steps]) => walk(steps));
  const walk = (steps) => list(steps).filter(isMap).flatMap((step) => [step, ...within(step)]);
  return [...walk(document.steps), ...walk(document.on_failure)];
}

function gist(step, kind) {
  const options = step[kind];
  if (options === null || kind === "switch" || kind === "parallel") return "";
  if (kind === "set" || !isMap(options)) return text(typeof options === "string" ? options : textOf(step, kind));
  if (kind === "http") return words(options.method, options.url);
  if (kind === "sleep") return words("until", options.until);
  if (kind === "stop") return "error" in options ? words("fails:", options.error) : text(options.result);
  return text(options.worksheet ?? options.step ?? options.name ?? options.title ?? options.items ?? options.when);
}

function rules({ retry, timeout, continue_on_error }) {
  const attempts = retry && (retry.max_attempts ? words("up to", retry.max_attempts, "attempts") : "with retries");
  return [attempts, timeout && words("within", timeout), continue_on_error && "goes on after an error"].filter(Boolean).join(" · ");
}

function node([name, tone], { id, badge, lines, inside, state = "", open = false }) {
  const head = [el("span.top", el(`span.kind.${tone}`, name), id && el("b", id), badge), lines];
  return inside ? el(`details.node.${state}`, { open }, el("summary", head), el("div.inside", inside)) : el(`div.node.${state}`, el("div", head));
}

function trigger([kind, given]) {
  const options = isMap(given) ? given : { expression: given ?? undefined };
  const about = [options.worksheet, list(options.events).map(text).join(" or "), list(options.fields).map(text).join(", "), options.field, options.offset, options.expression, options.tz];
  const lines = [el("code", about.map(text).filter(Boolean).join(" · ")), options.when && el("code.condition", words("when", options.when))];
  return node([Object.hasOwn(TRIGGERS, kind) ? TRIGGERS[kind] : text(kind), "good"], { lines, state: "end" });
}

/**
 * `mark(place, step)` may give a step a `state` (a class), a `badge`, what is `inside` it, and whether that is `open`.
 * `ending` does the same for the end of the flow.
 */
export function diagram(document, mark = () => ({}), ending = {}) {
  let left = MOST_STEPS;

  function stepAt(step, place, depth) {
    const kind = isMap(step) && kindOf(step);
    if (!kind) return el("li", node(["Not a step", "bad"], mark(place, {})));
    const blocks = depth < MOST_DEPTH ? blocksOf(kind, step[kind], `${place}.${kind}`).slice(0, MOST_STEPS) : [];
    const lines = [el("code", gist(step, kind)), "if" in step && el("code.condition", words("if", step.if)), el("small", rules(step))];
    const inside = !blocks.length && isMap(step[kind]) && json(step, kind);
    const own = node(KINDS[kind], { id: text(step.id ?? ""), lines, inside, ...mark(place, step) });
    const lanes = blocks.map(([title, steps, at]) => el("div.lane", el("code.title", title), sequence(steps, at, depth + 1)));
    return el(`li.${lanes.length ? "frame" : ""}`, { "data-key": place }, own, lanes.length > 0 && el("div.lanes", lanes));
  }

  const items = (steps, place, depth) => list(steps).map((step, index) => left-- > 0 && stepAt(step, `${place}[${index}]`, depth));
  const sequence = (steps, place, depth) => el("ol", items(steps, place, depth));
  const triggers = triggersOf(document).slice(0, MOST_STEPS).map(trigger);
  const fields = isMap(document.input) && el("code", text(Object.keys(document.input).join(", ")));
  const start = el("li.starts", triggers.length ? triggers : node(["Start", "good"], { lines: fields, state: "end" }));
  const end = el("li", { "data-key": "end" }, node(["End", "good"], { lines: el("code", text(document.result ?? "")), state: "end", ...ending }));
  const main = el("ol", start, items(document.steps, "steps", 1), end);
  const rescue = list(document.on_failure).length > 0 && el("div.rescue", el("code.title", "on failure"), sequence(document.on_failure, "on_failure", 1));
  return el("div.diagram", main, rescue);
}
