// Sample values to start from, guessed from a flow's fields and from the names that its expressions read.

import { isMap, kindOf, stepsOf, triggersOf } from "./diagram.js";

const NOW = new Date().toISOString();
const BY_TYPE = { integer: 1, number: 1, decimal: "1.00", boolean: true, date: NOW.slice(0, 10), datetime: NOW, list: [], object: {} };
const READS = /(?<![\w.])(input|steps|row)((?:\.[A-Za-z_]\w*)+)(?![\w(])(?:\s*(?:==\s*["']([^"']*)|([<>*/+-]=?|==)\s*\d))?/g;
const ACTING = /^(call|http|form|flow|\w+_rows?)$/;

const fieldSamples = (fields) =>
  Object.fromEntries(Object.entries(isMap(fields) ? fields : {}).map(([name, field]) => [name, field?.default ?? field?.options?.[0] ?? BY_TYPE[field?.type] ?? "text"]));

const textsIn = (value) => (typeof value === "string" ? [value] : value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : []);

function put(holder, [name, ...rest], value) {
  if (name === "__proto__") return;
  const has = Object.hasOwn(holder, name);
  if (!rest.length) return void (holder[name] = !has || holder[name] === "text" ? value : holder[name]);
  if (!has || !isMap(holder[name])) holder[name] = {};
  put(holder[name], rest, value);
}

/** The `input`, and by id the values of the `steps` that a trial stands in for. */
export function samplesFor(document) {
  const [, row] = triggersOf(document).find(([kind]) => kind.startsWith("row")) ?? [];
  const read = { input: row ? { worksheet: row.worksheet, row_id: "1", event: row.events?.[0] ?? "updated", row: {} } : fieldSamples(document.input), steps: {} };
  const acting = stepsOf(document).filter((step) => typeof step.id === "string" && ACTING.test(kindOf(step)));
  for (const step of acting) if (step.form) put(read.steps, [step.id], fieldSamples(step.form.fields));
  for (const [, root, names, text, sign] of textsIn(document).flatMap((each) => [...each.matchAll(READS)])) {
    if (root !== "row" || row) put(read, (root === "row" ? `input.row${names}` : root + names).split("."), text ?? (sign ? 1 : "text"));
  }
  const steps = acting.filter((step) => Object.hasOwn(read.steps, step.id)).map((step) => [step.id, stepSample(step, read.steps[step.id])]);
  const input = Object.keys(read.input).length ? read.input : null;
  return { input: document.batch ? [input] : input, steps: Object.fromEntries(steps) };
}

function stepSample(step, read) {
  if (step.find_rows) return [];
  if (step.http) return { status: 200, json: read.json ?? {} };
  return step.form ? fieldSamples(step.form.fields) : read;
}
