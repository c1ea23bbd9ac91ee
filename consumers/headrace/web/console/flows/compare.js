// The lines that differ between two texts of a flow.

import { el } from "../parts.js";
import "../vendor/jsdiff/diff.min.js";

const SEARCH_MS = 500;
const ended = (text) => `${text.trimEnd()}\n`;
const TAGS = { "+": "ins", "-": "del" };

export function comparison(before, after) {
  const patch = Diff.structuredPatch("", "", ended(before), ended(after), "", "", { context: 3, timeout: SEARCH_MS });
  if (!patch) return el("p.muted", "They differ too much to be compared.");
  if (!patch.hunks.length) return el("p.muted", "Their texts are the same.");
  const hunk = ({ newStart, lines }) => [el("small", `Line ${newStart}`), lines.map((line) => el(TAGS[line[0]] ?? "span", `${line[0]} ${line.slice(1).replaceAll("\t", "  ")}`))];
  return el("pre.comparison", { tabindex: 0 }, patch.hunks.map(hunk));
}
