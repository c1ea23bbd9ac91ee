// Workflows: their queues, their switches and how long their runs are kept.

import { get, within } from "../api.js";
import { count, counted, duration, named, period, relative } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { retentionAction, retentionIn, ruleFor } from "../retention.js";
import { listed, switchActions, where } from "../switches.js";
import { workspaceWarning } from "../workspace-state.js";

const { el } = ui;
const PAGE = 50;

export function workflows({ parameters, caller, signal }) {
  const { search, cursor } = parameters;
  const workspace = caller.workspace ?? parameters.workspace ?? null;
  const runs = (row) => ({ workspace, workflow: row.workflow });
  const inStatus = (field, status) => (row) => ui.figure(row[field], "runs", { ...runs(row), status }, counted(row[field]));
  const actions = (row) => [!caller.workspace && switchActions(row, workspace), retentionAction("Retention", workspace, row.workflow)];
  const columns = (retention) => [
    ["Workflow", (row) => [ui.link(named(row.workflow), "runs", runs(row)), " ", marks(row), about(row, retention)]],
    ["Held", inStatus("held", "NOT_STARTED"), "number"],
    ["Enqueued", inStatus("enqueued", "ENQUEUED"), "number"],
    ["Running", inStatus("running", "RUNNING"), "number"],
    ["Waiting", inStatus("waiting", "WAITING"), "number"],
    ["Oldest queued", (row) => ui.figure(row.oldest_wait_seconds, null, null, duration(row.oldest_wait_seconds)), "number"],
    ["In / out, 5 min", flow, "number"],
    ...(caller.manage ? [["Actions", (row) => el("div.actions", actions(row)), "controls wide"]] : []),
  ];

  async function load() {
    const [page, retention, warning] = await Promise.all([
      get(within(workspace, "/workflows"), { limit: PAGE, search, cursor }),
      retentionIn(workspace),
      workspaceWarning(parameters.workspace),
    ]);
    const nothing = search
      ? ui.noMatch("workflows", "workflows", page)
      : ui.empty("No workflows yet", ["They appear once a worker runs: ", el("code", "headrace worker APP")]);
    const list = page.items.length ? ui.table(columns(retention), page.items, (row) => row.workflow) : nothing;
    return [warning, ui.card(null, null, list), ui.pager("workflows", parameters, page.cursor)];
  }

  const fields = [
    !caller.workspace && ui.field("Workspace", ui.input("workspace", workspace, { placeholder: "All" })),
    ui.field("Search", ui.input("search", search, { placeholder: "Part of a name" })),
  ];
  return [ui.heading("Workflows", `Queues and switches ${where(workspace)}.`), ui.filters("workflows", fields), live(signal, load)];
}

const flow = (row) => ui.figure(row.added + row.finished, null, null, `${count(row.added)} / ${count(row.finished)}`);

const marks = (row) => [
  row.paused && ui.badge("warn", row.paused_until ? `Paused, resumes ${relative(row.paused_until)}` : "Paused"),
  row.disabled && ui.badge("bad", "Disabled"),
  row.slow && ui.badge("plain", "Slow"),
  row.parked > 0 && ui.badge("bad", `${count(row.parked)} parked`),
];

function about(row, retention) {
  const separately = (state, own = row[`${state}_in`]) =>
    !row.workspace && own.length && `${state}${row[state] ? " separately" : ""} in ${listed(own, row.workspaces_partial)}`;
  const everywhere = (state) => row.workspace && row[`${state}_everywhere`] && `${state} in every workspace`;
  const differs = !row.workspace && retention.rules.some((rule) => rule.workspace && [null, row.workflow].includes(rule.workflow));
  const notes = [
    row.version ? `version ${row.version}` : "no worker has it",
    row.rate && `at most ${row.rate}`,
    `kept ${period(ruleFor(retention, row.workspace, row.workflow).seconds)}${differs ? ", with exceptions" : ""}`,
    ["paused", "disabled"].map((state) => separately(state) || everywhere(state)),
  ];
  return el("small", notes.flat().filter(Boolean).join(" · "));
}
