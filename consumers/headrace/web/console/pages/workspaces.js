// Workspaces: what is left of their limits, the runs that are held, and which are closed.

import { get, within } from "../api.js";
import { named } from "../format.js";
import { limitColumns } from "../limits.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { workspaceLink } from "../workspace-state.js";
import { runsLeft } from "./workspace.js";

const { el } = ui;
const ORDERS = [["held", "Most held"], ["name", "Name"]];

const CLOSED = [
  ["Workspace", (row) => [workspaceLink(row.workspace), " ", ui.badge("bad", "Closed")]],
  ["Erasure", (row) => (row.erased ? "Erased" : `Erasing, ${runsLeft(row)} left`), "wide"],
];

export function workspaces({ parameters, caller, signal }) {
  const { search, sort = "held", cursor } = parameters;
  const name = (row) => [workspaceLink(row.workspace), el("small", row.custom ? "its own limits" : "the fleet's limits")];
  const list = (rows) => ui.table([["Workspace", name], ...limitColumns(caller)], rows, (row) => row.workspace);

  async function load() {
    if (caller.workspace) return ui.card(null, null, list([await get(within(caller.workspace, "/limits"))]));
    const [page, erasures] = await Promise.all([get("/limits", { search, sort, cursor }), allErasures()]);
    const open = page.items.filter((row) => !erasures.some((each) => each.workspace === row.workspace));
    const closed = erasures.filter((each) => each.workspace.toLowerCase().includes(search?.trim().toLowerCase() ?? ""));
    const nothing = search ? ui.noMatch("workspaces", "workspaces", page) : ui.empty("No workspaces yet", "A workspace appears with its first run.");
    return [
      (open.length > 0 || !closed.length) && ui.card(null, null, open.length ? list(open) : nothing),
      ui.pager("workspaces", parameters, page.cursor),
      closed.length > 0 && ui.card("Closed", "They take no runs until they are reopened", ui.table(CLOSED, closed, (row) => row.workspace)),
    ];
  }

  const fields = [ui.field("Search", ui.input("search", search, { placeholder: "Part of a name" })), ui.field("Order by", ui.choice("sort", ORDERS, sort))];
  return [
    ui.heading("Workspaces", "Past the soft limit, new runs are held. Past the hard limit, they fail. Open one for its retention."),
    !caller.workspace && ui.filters("workspaces", fields),
    live(signal, load),
  ];
}

async function allErasures(cursor) {
  const page = await get("/erasures", { cursor });
  return page.cursor ? [...page.items, ...(await allErasures(page.cursor))] : page.items;
}
