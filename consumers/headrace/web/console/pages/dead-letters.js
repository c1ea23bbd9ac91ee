// Dead letters, and sending them back.

import { action } from "../actions.js";
import { get, path, post } from "../api.js";
import { count, plural, relative } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;
const PREVIEW = 160;

function origin({ origin_topic, workspace, run_id }) {
  return [origin_topic, el("small", workspace && run_id ? ui.runLink(workspace, run_id, `${workspace} / ${run_id}`) : workspace)];
}

function message({ value, size }) {
  if (value === null) return el("span.muted", "a tombstone");
  return [el("code", value.slice(0, PREVIEW)), value.length > PREVIEW && el("small", `${count(size)} bytes in all`)];
}

function redrive(letter) {
  const again = Boolean(letter.redriven);
  return action(again ? "Redrive again" : "Redrive", {
    title: `Redrive ${letter.id}?`,
    about: "It goes back to its topic, or its run is retried. If the cause remains, it returns as a new letter.",
    fields: () => letter.value && el("div.card.quote", el("pre", { tabindex: 0 }, letter.value)),
    async perform() {
      const { done } = await post(path`/dead-letters/${letter.id}/redrive`, { again });
      return done ? `Redrove ${letter.id}` : `${letter.id} had been redriven already`;
    },
  });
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
  const filtered = code || workspace;
  const redriveAll = action(filtered ? "Redrive matching" : "Redrive all", {
    title: `Redrive all dead letters${code ? ` with ${code}` : ""}${workspace ? ` of ${workspace}` : ""}?`,
    about: "On every page, except those that have been redriven before.",
    async perform() {
      const { done, refused, refusals } = await post("/dead-letters/redrive", { code, workspace });
      const reason = refused ? `. Refused ${count(refused)}, the first because ${refusals[0].reason}` : "";
      return `Redrove ${plural(done, "letter")}${reason}`;
    },
  });

  async function load() {
    const page = await get("/dead-letters", { code, workspace, cursor });
    const nothing = filtered
      ? ui.empty("No dead letters match", page.cursor ? "None on this page; older ones may." : ui.link("Clear the filters", "dead-letters"))
      : ui.empty("No dead letters", "A message that cannot be handled is kept here with its cause.");
    return [ui.card(null, null, page.items.length ? ui.table(COLUMNS, page.items) : nothing), ui.pager("dead-letters", parameters, page.cursor)];
  }

  const text = (name) => el("input", { name, placeholder: "Any", value: parameters[name], spellcheck: "false" });
  return [
    ui.heading("Dead letters", "What could not be handled, newest first.", redriveAll),
    ui.filters("dead-letters", [ui.field("Code", text("code")), ui.field("Workspace", text("workspace"))]),
    live(signal, load),
  ];
}
