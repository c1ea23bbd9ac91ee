// A box for a flow's text. A plain text area takes the keys; beneath it lies a copy with line numbers, colours and marks.

import { el } from "../parts.js";

const TOKENS = /(\$\{\{.*?\}\})|((?:^|\s)#.*)|((?<=^[\s-]{0,80}|[{,]\s{0,2})(?:[\w.-]+|"[\w.-]+")(?=:(?:\s|$)))/g;
const LONGEST_COLOURED = 2000;
// A far longer text is refused by the server, and need not be drawn.
const MOST_LINES = 5000;

/** Its text is not passed through `el`, since it must take the same room as in the text area. */
function line(text) {
  const [node, shown] = [el("div"), text.replace(/[\u202a-\u202e\u2066-\u2069]/g, "\u200b")];
  let end = 0;
  for (const token of shown.length > LONGEST_COLOURED ? [] : shown.matchAll(TOKENS)) {
    const part = el(`span.${token[1] ? "expression" : token[2] ? "comment" : "key"}`);
    part.textContent = token[0];
    node.append(shown.slice(end, token.index), part);
    end = token.index + token[0].length;
  }
  node.append(shown.slice(end));
  return node;
}

export function textBox(label, onchange) {
  const plain = { spellcheck: "false", autocapitalize: "none", autocomplete: "off", autocorrect: "off" };
  const area = el("textarea", { "aria-label": label, "aria-describedby": "verdict", ...plain });
  const copy = el("div.copy", { "aria-hidden": true });
  let drawn = [];

  /** Only the lines between the unchanged start and end are made again. */
  function draw() {
    const all = area.value.split("\n");
    const lines = all.length > MOST_LINES ? [...all.slice(0, MOST_LINES), all.slice(MOST_LINES).join("\n")] : all;
    const most = Math.min(lines.length, drawn.length);
    let [first, last] = [0, 0];
    while (first < most && lines[first] === drawn[first]) first++;
    while (last < most - first && lines.at(-1 - last) === drawn.at(-1 - last)) last++;
    const old = [...copy.children];
    for (const node of old.slice(first, old.length - last)) node.remove();
    for (const text of lines.slice(first, lines.length - last)) copy.insertBefore(line(text), old[old.length - last] ?? null);
    drawn = lines;
  }

  area.oninput = () => {
    draw();
    onchange();
  };
  // Tab is left to move the focus. A new line keeps the indentation, by the one call that the browser can undo.
  area.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || event.ctrlKey || event.metaKey) return;
    const before = area.value.slice(0, area.selectionStart);
    const indentation = before.slice(before.lastIndexOf("\n") + 1).match(/^ *(- )?/)[0].replace("-", " ");
    if (indentation && document.execCommand("insertText", false, `\n${indentation}`)) event.preventDefault();
  };

  return {
    node: el("div.text-box", el("div", copy, area)),
    get text() {
      return area.value;
    },
    set text(text) {
      area.value = text;
      draw();
    },
    mark(numbers) {
      [...copy.children].forEach((node, index) => node.classList.toggle("mistaken", numbers.includes(index + 1)));
      area.ariaInvalid = numbers.length ? "true" : null;
    },
    goTo(number) {
      const at = drawn.slice(0, number).join("\n").length;
      area.focus({ preventScroll: true });
      area.setSelectionRange(at, at);
      copy.children[number - 1]?.scrollIntoView({ block: "center" });
    },
  };
}
