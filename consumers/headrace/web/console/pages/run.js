// One run: why it waits or failed, its timeline, its values and the runs related to it.

import { get, within } from "../api.js";
import { pathCard } from "../flows/path.js";
import { count, duration, named, plural, relative, secondsBetween } from "../format.js";
import { hooksCard } from "../hooks.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { briefly, downloadAction, runActions, runPath } from "../run-actions.js";
import { streamsCard } from "../streams.js";
import { tagLinks } from "../tags.js";
import { brief, timeline } from "../timeline.js";
import { formsTable } from "./forms.js";
import { runsTable } from "./runs.js";

const { el } = ui;
const SIGNALS_NAMED = 3;

export function run({ parameters, caller, signal }) {
  const [workspace, id] = [caller.workspace ?? parameters.workspace, parameters.id];
  if (!id) return ui.empty("Which run?", ui.link("Choose one from the list", "runs"));
  if (!workspace) return ui.empty("In which workspace?", ui.link(`Look for ${named(id)} in all of them`, "runs", { id }));
  const target = runPath({ workspace, run_id: id });
  const streams = streamsCard(target);
  const path = pathCard(target);
  let names = [];

  async function load() {
    // A server that lacks the encryption keys can describe a run, but not read its journal.
    const part = (name, empty) => get(`${target}/${name}`).catch((error) => ({ ...empty, trouble: el("p.fault", error.message) }));
    const [run, history, saved, written, hooks] = await Promise.all([
      briefly({ workspace, run_id: id }),
      part("timeline", { spans: [], children: [], unread: [] }),
      part("state"),
      part("streams", { streams: names }),
      part("hooks", { items: [] }),
    ]);
    names = written.streams;
    // The run that takes a merged start's place may not be stored yet, or may have been deleted.
    const successor = run.merged_into && (await briefly({ workspace, run_id: run.merged_into }).catch(() => null));
    const forms = run.is_flow && !run.ended && caller.manage && (await get(within(workspace, "/forms"), { run_id: id }).catch(() => null));
    const trail = [
      ui.link("Runs", "runs"),
      " / ",
      ui.link(named(workspace), "runs", { workspace }),
      " / ",
      ui.link(named(run.workflow), "runs", { workspace, workflow: run.workflow }),
    ];
    return [
      ui.heading([named(id), " ", ui.status(run)], trail, runActions(run, caller)),
      tagLinks(run.tags, { workspace }),
      explanation(run, successor),
      signalsNotTaken(run, history.spans),
      facts(run, caller),
      streams(names),
      !run.ended && hooksCard(target, hooks),
      forms?.items?.length > 0 && ui.card("Open forms", forms.cursor && "The oldest of more", formsTable(workspace, forms.items, false)),
      run.is_flow && !run.merged_into && path(run, history.spans),
      !run.merged_into && ui.card("Timeline", history.truncated && "Only the end of a longer history", history.trouble ?? timeline(run, history.spans)),
      history.children.length > 0 && ui.card("Children", null, runsTable(history.children, { workspace })),
      history.unread.length > 0 && unread(history),
      el(
        "div.columns",
        ui.card("Input", null, ui.json(run, "input"), downloadAction(run, "input")),
        saved.state !== null && ui.card("State", null, saved.trouble ?? ui.json(saved, "state")),
        run.status === "COMPLETED" && ui.card("Result", null, ui.json(run, "result"), downloadAction(run, "result")),
      ),
    ];
  }

  return live(signal, load);
}

function explanation(run, successor) {
  const { error, status, due, waiting_for, workspace, merged_into } = run;
  if (merged_into) {
    const outcome = successor && [" ", ui.status(successor), el("small", successor.error?.message ?? successor.waiting_for)];
    return ui.notice("plain", "Another run took its place", ui.runLink(workspace, merged_into), outcome);
  }
  if (error) {
    const title = error.type ? `${error.code} (${error.type})` : error.code;
    const place = error.traceback && el("details", { open: status === "FAILED" }, el("summary", "Traceback"), ui.block(error.traceback));
    return ui.notice(status === "FAILED" ? "bad" : "plain", title, error.message, place);
  }
  const wake = due && secondsBetween(due) < -10 && el("small", `It is next due ${relative(due)}.`);
  return waiting_for && ui.notice(ui.standing(run)[0], "Waiting for", waiting_for, wake);
}

function signalsNotTaken(run, spans) {
  const missed = spans.filter((span) => span.kind === "signal" && ["refused", "unread"].includes(span.status));
  const fate = ({ error }) => (error ? `was refused: ${error.message}` : run.ended ? "was never awaited." : "is not awaited, so it is unread.");
  const line = (span) => el("div", el("code", named(span.name)), ` ${fate(span)}`);
  const more = missed.length > SIGNALS_NAMED && el("small", "These are the latest. The timeline has the others.");
  return missed.length > 0 && ui.notice("warn", `${plural(missed.length, "signal")} not taken`, missed.slice(-SIGNALS_NAMED).map(line), more);
}

function facts(run, caller) {
  const workflow = run.version ? `${run.workflow}, version ${run.version}` : run.workflow;
  const flow = { workspace: run.workspace, name: run.workflow, version: run.version };
  const link = (id) => ui.runLink(run.workspace, id);
  return ui.facts({
    [run.is_flow ? "Flow" : "Workflow"]: run.is_flow && caller.manage ? ui.link(workflow, "flow", flow) : workflow,
    Started: ui.when(run.created),
    Took: run.ended && duration(secondsBetween(run.created, run.ended)),
    Phase: run.phase,
    Parent: run.parent_id && link(run.parent_id),
    "Starts merged into it": run.merged > 0 && count(run.merged),
    "Forked from": run.origin_step && [link(run.origin_id), ` at ${run.origin_step}`],
    "Restart of": run.origin_id && !run.origin_step && link(run.origin_id),
    "Forks and restarts": run.rerun_ids.length > 0 && run.rerun_ids.map((id) => el("div", link(id))),
    Lane: run.lane,
    Worker: run.owner,
    Delivery: count(run.delivery),
    "Operator retries": run.retries > 0 && count(run.retries),
    "Held or redirected for": !ui.GROUPED[run.reason] && run.reason,
  });
}

function unread({ unread, more_unread }) {
  const columns = [
    ["Name", (mail) => named(mail.name)],
    ["Kind", (mail) => mail.kind],
    ["Payload", (mail) => ["signal", "update", "callback", "answer"].includes(mail.kind) && brief(null, mail, "payload"), "wide"],
    ["Id", (mail) => mail.id, "wide"],
  ];
  return ui.card("Unread mail", more_unread && "The first of more", ui.table(columns, unread, (mail) => mail.id));
}
