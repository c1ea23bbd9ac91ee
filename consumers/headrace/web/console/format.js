// Values as people read them.

// Controls, line separators and the marks that reorder text.
const UNSAFE = /[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Text with its control characters spelt out. Only blocks of text keep their line breaks. */
export const visible = (text, lines = false) =>
  String(text).replace(UNSAFE, (character) => (lines && character === "\n" ? character : escaped(character)));

/** A name, in quotes if it begins or ends with a space, which would otherwise not be seen. */
export const named = (name) => (name === name.trim() ? name : `“${name}”`);

export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text);

export const count = (value) => value?.toLocaleString("en", { maximumFractionDigits: 1 }) ?? "–";

/** A count of stored runs, which the server stops at `most`. */
export const counted = (value, most = 2_000_000) => (value >= most ? `${count(value)}+` : count(value));

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${count(seconds)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${count(seconds < 600 ? seconds / 60 : Math.round(seconds / 60))} min`;
  return seconds < 172_800 ? `${count(seconds / 3600)} h` : `${count(seconds / 86_400)} days`;
}

/** A period that somebody chose, in the largest unit that gives it exactly. */
export function period(seconds) {
  const units = [[86_400, "day"], [3600, "hour"], [60, "minute"]];
  const [size, unit] = units.find(([each]) => seconds % each === 0) ?? [1, "second"];
  return plural(seconds / size, unit);
}

export const clock = (moment) => new Date(moment).toLocaleTimeString("en-GB");

export const secondsBetween = (from, to) => (new Date(to ?? Date.now()) - new Date(from)) / 1000;

export function relative(moment) {
  const seconds = secondsBetween(moment);
  if (Math.abs(seconds) < 10) return "just now";
  return seconds > 0 ? `${duration(seconds)} ago` : `in ${duration(-seconds)}`;
}

export const sum = (rows, field) => rows.reduce((total, row) => total + (row[field] ?? 0), 0);
