// The list of runs: filtering it, counting it, and finding one by its id.

import { firstRows, get, within } from "../api.js";
import { bulkActions } from "../bulk.js";
import { clock, duration, named, plural, secondsBetween, shortened } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { chosenTags, splitTag, tagLinks, withTag } from "../tags.js";
import { workspaceWarning } from "../workspace-state.js";

const { el } = ui;
const COUNT_WAIT_MS = 500;
const COUNT_FRESH_MS = 5000;
const RESTS_PER_COUNT = 20;

/** A tag's link narrows the list that `parameters` gives. */
export function runsTable(rows, parameters) {
  const doing = (run) =>
    run.error ? [run.error.code, el("small", shortened(run.error.message, 140))] : (run.waiting_for ?? run.phase);
  const columns = [
    ["Run", (run) => [ui.runLink(run.workspace, run.run_id), el("small", named(run.workspace)), tagLinks(run.tags, parameters)], "id"],
    ["Workflow", (run) => named(run.workflow), "name"],
    ["Status", (run) => ui.status(run)],
    ["Started", (run) => ui.when(run.created)],
    ["Took", (run) => run.ended && duration(secondsBetween(run.created, run.ended)), "number"],
    ["Waiting for, or error", doing, "wide"],
  ];
  return ui.table(columns, rows, (run) => [run.workspace, run.run_id]);
}

export function runs({ parameters, caller, signal }) {
  const load = parameters.id ? lookUp(parameters, caller, signal) : list(parameters, caller);
  return [ui.heading("Runs", "Newest first."), form(parameters, caller), chosenTags(parameters), live(signal, load)];
}

function form(parameters, caller) {
  const text = (name, placeholder) => ui.input(name, parameters[name], { placeholder });
  const statuses = [["", "Any"], ...Object.entries(ui.STATUSES).map(([name, [, title]]) => [name, title])];
  const tag = { placeholder: "name=value", pattern: "\\s*[^=:\\s][^=:]*[=:].*\\S.*", title: "A name and a value, such as customer=amy" };
  const fields = [
    !caller.workspace && ui.field("Workspace", text("workspace", "Any")),
    ui.field("Workflow", text("workflow", "Any")),
    ui.field("Status", ui.choice("status", statuses, parameters.status?.toUpperCase())),
    ui.field("Error code", text("error_code", "Any")),
    ui.field("Tag", ui.input("tag", null, tag)),
    ui.field("Run id", text("id", "Go to a run")),
  ];

  function destination({ id, tag, ...values }) {
    // After a search that found nothing, the id is still in its box. Another filter then replaces it.
    const filtering = id === parameters.id && (tag || values.workflow || values.status || values.error_code);
    if (id && !filtering) return ui.href("runs", { workspace: values.workspace, id });
    const kept = { ...values, tag: parameters.tag };
    return ui.href("runs", tag ? withTag(kept, splitTag(tag).map((part) => part.trim())) : kept);
  }

  return ui.filters("runs", fields, destination);
}

/** Looks in every workspace that the key reaches, whatever the filters say. */
const lookUp = ({ id, workspace }, caller, signal) => async () => {
  const { items, cursor } = await get(within(caller.workspace, "/runs"), { run_id: id, limit: 500 });
  const meant = items.filter((run) => !workspace || run.workspace === workspace);
  if (meant.length === 1 && !signal.aborted) location.replace(ui.href("run", { workspace: meant[0].workspace, id }));
  if (!items.length) {
    const where = caller.workspace ? "This workspace has no run" : "No workspace has a run";
    return ui.card(null, null, ui.empty(`${where} ${named(id)}`, "Ids are exact, capitals included. One that was just started may still be in Kafka."));
  }
  const title = `${cursor ? "Over " : ""}${plural(items.length, "run")} with this id`;
  return ui.card(title, !meant.length && `None of them is in ${named(workspace)}`, runsTable(items, {}));
};

function list(parameters, caller) {
  const { workflow, error_code, tag, cursor } = parameters;
  const workspace = caller.workspace ?? parameters.workspace;
  const filter = { workflow, status: parameters.status?.toUpperCase(), error_code, tag };
  const filtered = parameters.workspace || Object.values(filter).some(Boolean);
  const total = counter(() => get(within(workspace, "/run-count"), filter));

  return async () => {
    const [page, warning] = await Promise.all([firstRows(within(workspace, "/runs"), { ...filter, cursor }), workspaceWarning(parameters.workspace)]);
    const nothing = filtered || cursor ? ui.noMatch("runs", "runs", page) : ui.empty("No runs yet", ["Start one with ", el("code", "headrace start WORKFLOW"), "."]);
    const size = cursor || page.cursor ? await total() : plural(page.items.length, "run");
    return [
      warning || ui.warnings(page),
      (page.items.length > 0 || page.cursor) && el("div.toolbar", el("h2", size), filtered && el("div.actions", bulkActions(workspace, filter))),
      ui.card(null, null, page.items.length ? runsTable(page.items, parameters) : nothing),
      ui.pager("runs", parameters, page.cursor),
    ];
  };
}

/** Counting millions is slow. So the list does not wait for it, it is repeated seldom, and an old count gives its time. */
function counter(read) {
  let text = "Counting…", countedAt, nextAt = 0, counting;

  async function recount() {
    const began = Date.now();
    nextAt = Infinity;
    try {
      [text, countedAt] = [plural((await read()).count, "run"), Date.now()];
    } catch {
      [text, countedAt] = ["The runs could not be counted", null];
    }
    nextAt = Date.now() + (Date.now() - began) * RESTS_PER_COUNT;
  }

  return async () => {
    if (Date.now() >= nextAt) counting = recount();
    await Promise.race([counting, new Promise((resolve) => setTimeout(resolve, COUNT_WAIT_MS))]);
    return countedAt && Date.now() - countedAt > COUNT_FRESH_MS ? `${text} at ${clock(countedAt)}` : text;
  };
}
