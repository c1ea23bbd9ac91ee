// Dead letters, and sending them back.

import { action } from "../actions.js";
import { get, path, post } from "../api.js";
import { ONLY_THOSE, bulkOutcome } from "../bulk.js";
import { count, named, plural, relative, shortened } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;
const PREVIEW = 160;
const EFFECT = "goes back to its topic, or its run is retried. If the cause remains, it returns as a new letter.";
const REPEATING = "Trying again is safe for runs, which act on a message once. Other readers of a topic may see a second copy.";

function origin({ origin_topic, workspace, run_id }) {
  return [origin_topic, el("small", workspace && run_id ? ui.runLink(workspace, run_id, `${workspace} / ${run_id}`) : workspace)];
}

function message({ value, size }) {
  if (value === null) return el("span.muted", "a tombstone");
  return [el("code", shortened(value, PREVIEW)), value.length > PREVIEW && el("small", `${count(size)} bytes in all`)];
}

function redrive(letter) {
  const again = Boolean(letter.redriven);
  const cut = letter.value && new Blob([letter.value]).size < letter.size && el("small", `Shown in part, of ${count(letter.size)} bytes.`);
  const plan = () => ({
    about: [`It ${EFFECT}`, again && `It was redriven ${relative(letter.redriven)}.`],
    fields: letter.value && el("div", ui.block(letter.value), cut),
    repeating: REPEATING,
    async perform() {
      const { done } = await post(path`/dead-letters/${letter.id}/redrive`, { again });
      return done ? `Redrove ${letter.id}` : `${letter.id} had been redriven already`;
    },
  });
  return action(again ? "Redrive again" : "Redrive", { title: `Redrive ${letter.id}?`, plan });
}

function redriveAll(code, workspace) {
  async function plan() {
    const { count: agreed, bound } = await get("/dead-letters/count", { code, workspace });
    if (!agreed) return { about: "There is none that has not been redriven." };
    return {
      about: [`This redrives ${plural(agreed, "letter")}: those on every page that have not been redriven before. Each ${EFFECT}`, ONLY_THOSE],
      confirm: `Redrive ${plural(agreed, "letter")}`,
      repeating: REPEATING,
      async perform() {
        const result = await post("/dead-letters/redrive", { code, workspace, bound });
        return bulkOutcome(`Redrove ${plural(result.done, "letter")}`, agreed, result);
      },
    };
  }
  const title = `Redrive all dead letters${code ? ` with ${named(code)}` : ""}${workspace ? ` of ${named(workspace)}` : ""}?`;
  return action(code || workspace ? "Redrive matching" : "Redrive all", { title, plan });
}

const COLUMNS = [
  ["Cause", (letter) => [ui.badge("bad", letter.code ?? "No code"), el("small", letter.message)]],
  ["From", origin, "name wide"],
  ["Message", message, "wide"],
  ["When", (letter) => [ui.when(letter.at), letter.redriven && el("small", `redriven ${relative(letter.redriven)}`)], "name"],
  ["Actions", (letter) => el("div.actions", redrive(letter)), "controls wide"],
];

export function deadLetters({ parameters, signal }) {
  const { code, workspace, cursor } = parameters;

  async function load() {
    const page = await get("/dead-letters", { code, workspace, cursor });
    const nothing =
      code || workspace || cursor
        ? ui.noMatch("dead letters", "dead-letters", page)
        : ui.empty("No dead letters", "A message that cannot be handled is kept here with its cause.");
    const list = page.items.length ? ui.table(COLUMNS, page.items, (letter) => letter.id) : nothing;
    return [ui.warnings(page), ui.card(null, null, list), ui.pager("dead-letters", parameters, page.cursor)];
  }

  const text = (name) => ui.input(name, parameters[name], { placeholder: "Any" });
  return [
    ui.heading("Dead letters", "What could not be handled, newest first.", redriveAll(code, workspace)),
    ui.filters("dead-letters", [ui.field("Code", text("code")), ui.field("Workspace", text("workspace"))]),
    live(signal, load),
  ];
}
