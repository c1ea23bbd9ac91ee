// The editor's trial: sample values, and what the draft did with them.

import { ask, within } from "../api.js";
import { checkedJson } from "../json.js";
import * as ui from "../parts.js";
import { jsonBox } from "../run-actions.js";
import { shownValue } from "./path.js";
import { samplesFor } from "./samples.js";

const { el } = ui;
const BOXES = {
  input: ["Input", 'JSON. A date is {"$date": "2030-12-31"}, and money {"$numberDecimal": "9.50"}.'],
  steps: ["Values of steps", 'JSON by step id, such as {"review": {"approved": false}}. Others get made-up values.'],
  errors: ["Steps that fail", 'JSON by step id, such as {"invoice": "It is down"}.'],
};

/** `draft()` resolves to its `text` and `document`. `show(trial)` is called with each result. */
export function trialForm(workspace, { draft, show, onchange }) {
  const boxes = Object.fromEntries(Object.keys(BOXES).map((name) => [name, jsonBox(name, { rows: name === "errors" ? 1 : 5 })]));
  const outcome = el("div.stack", { "aria-live": "polite" });
  const run = el("button.primary", "Try it");
  const say = (...content) => outcome.replaceChildren(...el("div", content).childNodes);

  async function guess() {
    const { document } = await draft();
    if (!document) return;
    for (const [name, value] of Object.entries(samplesFor(document))) boxes[name].value = JSON.stringify(value, null, 2);
    onchange();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (run.ariaBusy) return;
    run.ariaBusy = "true";
    say(el("p.muted", "Trying…"));
    try {
      if (Object.values(boxes).every((box) => !box.value.trim())) await guess();
      const given = Object.entries(boxes).filter(([, box]) => box.value.trim());
      const samples = given.map(([name, box]) => `, "${name}": ${checkedJson(box.value, `“${BOXES[name][0]}”`)}`);
      const { text } = await draft();
      const trial = await ask(within(workspace, "/flow-trial"), `{"flow": ${JSON.stringify(text)}${samples.join("")}}`);
      const { error, result } = trial;
      say(error ? ui.notice("bad", `The trial failed: ${error.code}`, error.message) : ui.notice("good", "The trial completed", shownValue(result)));
      show({ ...trial, text });
    } catch (error) {
      say(ui.notice("bad", "It could not be tried", error.message));
      show(null);
    }
    run.ariaBusy = null;
    outcome.scrollIntoView({ block: "nearest" });
  }

  const fields = Object.entries(BOXES).map(([name, [title, hint]]) => ui.field(title, boxes[name], hint));
  const buttons = el("div.actions", run, el("button", { type: "button", onclick: guess }, "Guess samples"));
  const form = el("form.stack.trial", { onsubmit, oninput: onchange }, el("div.samples", fields), buttons, outcome);
  return {
    form,
    get samples() {
      return Object.fromEntries(Object.entries(boxes).map(([name, box]) => [name, box.value]));
    },
    set samples(samples) {
      for (const [name, box] of Object.entries(boxes)) box.value = samples?.[name] ?? "";
    },
  };
}
