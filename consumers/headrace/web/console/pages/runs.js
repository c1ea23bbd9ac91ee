// The list of runs, and what each waits for.

import { get, path } from "../api.js";
import { duration, secondsBetween } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;

export function runsTable(rows) {
  const doing = (run) =>
    run.error ? [run.error.code, el("small", run.error.message.slice(0, 140))] : (run.waiting_for ?? run.phase);
  const columns = [
    ["Run", (run) => [ui.runLink(run.workspace, run.run_id), el("small", run.workspace)], "id"],
    ["Workflow", (run) => run.workflow, "name"],
    ["Status", (run) => ui.status(run.status)],
    ["Started", (run) => ui.when(run.created)],
    ["Took", (run) => run.ended && duration(secondsBetween(run.created, run.ended)), "number"],
    ["Waiting for, or error", doing, "wide"],
  ];
  return ui.table(columns, rows);
}

export function runs({ parameters, caller, signal }) {
  const { workflow, status, error_code, cursor } = parameters;
  const workspace = caller.workspace ?? parameters.workspace;
  const text = (name, placeholder) => el("input", { name, placeholder, value: parameters[name], spellcheck: "false" });
  const statuses = [["", "Any"], ...Object.entries(ui.STATUSES).map(([name, [, title]]) => [name, title])];
  const fields = [
    !caller.workspace && ui.field("Workspace", text("workspace", "Any")),
    ui.field("Workflow", text("workflow", "Any")),
    ui.field("Status", ui.choice("status", statuses, status)),
    ui.field("Error code", text("error_code", "Any")),
    ui.field("Run id", text("id", "Go to a run")),
  ];
  const destination = ({ id, ...values }) =>
    id ? ui.href("run", { workspace: caller.workspace ?? (values.workspace || "default"), id }) : ui.href("runs", values);

  async function load() {
    const target = workspace ? path`/workspaces/${workspace}/runs` : "/runs";
    const page = await get(target, { workflow, status, error_code, cursor });
    const nothing =
      parameters.workspace || workflow || status || error_code || cursor
        ? ui.empty("No runs match", page.cursor ? "None on this page; older runs may." : ui.link("Clear the filters", "runs"))
        : ui.empty("No runs yet", ["Start one with ", el("code", "headrace start WORKFLOW"), "."]);
    return [ui.card(null, null, page.items.length ? runsTable(page.items) : nothing), ui.pager("runs", parameters, page.cursor)];
  }

  return [ui.heading("Runs", "Newest first."), ui.filters("runs", fields, destination), live(signal, load)];
}
