// Workspaces: what is left of their limits, and the runs that are held.

import { action } from "../actions.js";
import { get, path, post } from "../api.js";
import { count, relative } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;

export function workspaces({ parameters, caller, signal }) {
  const columns = [
    ["Workspace", (row) => [ui.link(row.workspace, "runs", { workspace: row.workspace }), el("small", row.custom ? "its own limits" : "the fleet's limits")]],
    ["Soft limit", (row) => allowance(row.soft, row.soft_left, "tokens"), "wide"],
    ["Hard limit", (row) => allowance(row.hard, row.hard_left, "starts", row.hard_resets), "wide"],
    ["Held", (row) => ui.figure(row.held, "runs", { workspace: row.workspace, status: "NOT_STARTED" }), "number"],
    !caller.workspace && ["Actions", (row) => el("div.actions", actions(row)), "controls wide"],
  ].filter(Boolean);

  async function load() {
    const page = caller.workspace
      ? { items: [await get(path`/workspaces/${caller.workspace}/limits`)] }
      : await get("/limits", { cursor: parameters.cursor });
    const nothing = ui.empty("No workspaces yet", "A workspace appears with its first run.");
    return [ui.card(null, null, page.items.length ? ui.table(columns, page.items) : nothing), ui.pager("workspaces", parameters, page.cursor)];
  }

  return [ui.heading("Workspaces", "Past the soft limit, new runs are held. Past the hard limit, they fail."), live(signal, load)];
}

function allowance(rate, left, noun, resets) {
  if (left === null) return el("span.muted", "unlimited");
  const max = parseInt(rate);
  const meter = el("meter", { max, value: left, low: max / 10, high: max / 3, optimum: max, "aria-label": `${noun} left` });
  return [meter, `${count(left)} ${noun} left`, el("small", `of ${rate}`, resets && `, resets ${relative(resets)}`)];
}

function actions(row) {
  const target = path`/limits/${row.workspace}`;
  const rate = (name) => el("input", { name, value: row[name], required: true });
  // Sending a limit that was not edited would pin the fleet's value to this workspace.
  const edited = (values) => Object.fromEntries(Object.entries(values).filter(([name, value]) => value !== row[name]));
  const edit = action("Set limits", {
    title: `Limits of ${row.workspace}`,
    about: "A rate such as 10/s, 100/min, 5000/h or 20000/d, or unlimited.",
    fields: () => [ui.field("Soft limit", rate("soft")), ui.field("Hard limit", rate("hard"))],
    async perform(values) {
      if (!Object.keys(edited(values)).length) return "Nothing was changed";
      await post(target, edited(values), "PATCH");
      return `Set the limits of ${row.workspace}`;
    },
  });
  const reset = action("Reset", {
    title: `Reset the limits of ${row.workspace}?`,
    about: "It goes back to the fleet's limits. What it has used stays used.",
    perform: () => post(target, {}, "DELETE").then(() => `Reset the limits of ${row.workspace}`),
  });
  return [row.custom && reset, edit];
}
