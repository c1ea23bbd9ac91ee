// Limits on steps: what is in use, what waits, and the dialogs that change them.

import { action } from "../actions.js";
import { get, path, send } from "../api.js";
import { count, counted, named, relative } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;
const bound = (value) => String(value ?? "unlimited");
const term = (value, declared) => [bound(value), value !== declared && el("small", `the code says ${bound(declared)}`)];
const per = ({ per, keyed }) => (keyed ? (per === "fleet" ? "key" : "workspace and key") : per);

const USAGE = [
  ["In use", (row) => ui.figure(row.in_use), "number"],
  ["Started this period", (row) => ui.figure(row.started), "number"],
  ["Waiting", (row) => ui.figure(row.waiting, null, null, counted(row.waiting)), "number"],
];

const LIMITS = [
  ["Limit", (row) => [ui.link(named(row.name), "step-limits", { name: row.name }), " ", row.paused > 0 && ui.badge("warn", `${count(row.paused)} paused`), el("small", row.steps.map(named).join(", "))]],
  ["Rate", (row) => term(row.rate, row.declared_rate)],
  ["Concurrency", (row) => term(row.concurrency, row.declared_concurrency)],
  ["Per", per],
  ...USAGE,
  ["Actions", (row) => el("div.actions", actions(row)), "controls wide"],
];

const DIVISIONS = [
  ["Division", (row) => [row.workspace ? named(row.workspace) : "All workspaces", row.key_hash && el("small", `key with hash ${row.key_hash}`)]],
  ...USAGE,
  ["Paused", (row) => (row.paused_until ? ui.badge("warn", `Goes on ${relative(row.paused_until)}`) : el("span.muted", "no")), "wide"],
];

function actions({ name, custom }) {
  const target = path`/step-limits/${name}`;
  const saved = ({ rate, concurrency }) => `The limit ${named(name)} is now: rate ${bound(rate)}, concurrency ${bound(concurrency)}`;

  async function edit() {
    const shown = await get(target);
    const input = (field) => ui.input(field, bound(shown[field]), { required: true });
    return {
      about: "These hold for each division, in place of the code's values, until the limit is reset.",
      fields: [ui.field("Rate", input("rate"), "Such as 10/s or 100/min, or unlimited."), ui.field("Concurrency", input("concurrency"), "A whole number, or unlimited.")],
      async perform(values) {
        // Sending a value that is already in force would pin the code's.
        const edited = Object.fromEntries(Object.entries(values).filter(([field, value]) => value !== bound(shown[field])));
        if (/^\d+$/.test(edited.concurrency)) edited.concurrency = Number(edited.concurrency);
        return saved(Object.keys(edited).length ? await send("PATCH", target, edited) : shown);
      },
    };
  }

  async function reset() {
    const { declared_rate, declared_concurrency } = await get(target);
    return {
      about: `It goes back to the code's values: rate ${bound(declared_rate)}, concurrency ${bound(declared_concurrency)}.`,
      perform: () => send("DELETE", target).then(saved),
    };
  }

  return [
    custom && action("Reset", { title: `Reset the limit ${named(name)}?`, plan: reset }),
    action("Change", { title: `The limit ${named(name)}`, plan: edit }),
  ];
}

export function stepLimits({ parameters: { name }, signal }) {
  const list = (rows) => ui.card(null, null, ui.table(LIMITS, rows, (row) => row.name));

  async function all() {
    const { items } = await get("/step-limits");
    return items.length ? list(items) : ui.card(null, null, ui.empty("No step has a limit", "Give one with @app.step(limit=headrace.Limit(...))."));
  }

  async function one() {
    const limit = await get(path`/step-limits/${name}`);
    const divisions = ui.table(DIVISIONS, limit.divisions, (row) => [row.workspace, row.key_hash]);
    return [list([limit]), ui.card("Divisions", "The busiest first", limit.divisions.length ? divisions : ui.empty("Idle", "No step has used it lately."))];
  }

  return [
    name
      ? ui.heading(named(name), [ui.link("Step limits", "step-limits"), " / one limit, division by division"])
      : ui.heading("Step limits", "How often, and how many at once, steps may execute across the fleet."),
    live(signal, name ? one : all),
  ];
}
