// Locks: who holds each, and who waits.

import { get, within } from "../api.js";
import { count, named, relative } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { workspaceWarning } from "../workspace-state.js";

const { el } = ui;

function holder(lock, { run_id, workflow, phase, value, since, until }) {
  const notes = [workflow, phase ?? value, `taken ${relative(since)}`, until && `lapses ${relative(until)}`];
  return el("div", run_id ? ui.runLink(lock.workspace, run_id) : "Set from outside", el("small", notes.filter(Boolean).join(" · ")));
}

function waiters(lock) {
  const more = lock.waiting - lock.waiters.length;
  const links = ui.commas(lock.waiters.map((id) => ui.runLink(lock.workspace, id)));
  return [links, more > 0 && ` and ${count(more)} more`];
}

const COLUMNS = [
  ["Key", (lock) => [named(lock.key), el("small", named(lock.workspace))]],
  ["Held by", (lock) => lock.holders.map((each) => holder(lock, each)), "name wide"],
  ["Waiting", (lock) => ui.figure(lock.waiting), "number"],
  ["Waiters, in their turn", waiters, "wide"],
];

export function locks({ parameters, caller, signal }) {
  const workspace = caller.workspace ?? parameters.workspace;

  async function load() {
    const [page, warning] = await Promise.all([get(within(workspace, "/locks"), { cursor: parameters.cursor }), workspaceWarning(workspace)]);
    const nothing = ui.empty("No lock is held", "A lock appears here while something holds it or waits for it.");
    const list = page.items.length ? ui.table(COLUMNS, page.items, (lock) => [lock.workspace, lock.key]) : nothing;
    return [warning, ui.card(null, null, list), ui.pager("locks", parameters, page.cursor)];
  }

  const scope = ui.field("Workspace", ui.input("workspace", workspace, { placeholder: "All" }));
  return [
    ui.heading("Locks", "To free a lock that a run holds, cancel the run."),
    !caller.workspace && ui.filters("locks", scope),
    live(signal, load),
  ];
}
