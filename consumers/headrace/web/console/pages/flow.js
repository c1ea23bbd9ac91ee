// One flow: its diagram and text, its versions, its webhook and its latest runs.

import { get, within } from "../api.js";
import { comparison } from "../flows/compare.js";
import { diagram } from "../flows/diagram.js";
import { readDraft } from "../flows/drafts.js";
import { deleteAction, renewAction, rollBackAction, startAction, switchAction } from "../flows/flow-actions.js";
import { flowPath, trail, workspaceOf } from "../flows/frame.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { stateOf, triggersOf } from "./flows.js";
import { runsTable } from "./runs.js";

const { el } = ui;
const RUNS_SHOWN = 5;
const VERSIONS_UNFOLDED = 8;

export function flow({ parameters, caller, signal }) {
  const [workspace, { name, version, against }] = [workspaceOf(parameters, caller), parameters];
  if (!name) return ui.empty("Which flow?", ui.link("Choose one from the list", "flows"));
  const target = flowPath(workspace, name);
  const here = (text, more) => ui.link(text, "flow", { workspace, name, ...more });

  async function load() {
    const [flow, versions, other, runs] = await Promise.all([
      get(target, { version }),
      get(`${target}/versions`),
      against && get(target, { version: against }),
      get(within(workspace, "/runs"), { workflow: name, limit: RUNS_SHOWN }),
    ]);
    const webhook = flow.triggers.includes("webhook") && (await get(`${target}/webhook`).catch((error) => ({ trouble: error.message })));
    const { shown } = flow;
    const edit = el("a.button.primary", { href: ui.href("flow-editor", { workspace, name }) }, readDraft(workspace, name) ? "Edit the draft" : "Edit");
    return [
      ui.heading([name, " ", stateOf(flow)], trail(workspace), edit, flow.enabled && startAction(flow, caller), switchAction(flow), deleteAction(flow)),
      flow.description && el("p.lines.description", flow.description),
      shown.version !== flow.version && ui.notice("warn", `This is version ${shown.version}`, here(`Version ${flow.version} is in force`)),
      other && changes(other.shown, shown),
      ui.facts({ "Version in force": flow.version, "Started by": triggersOf(flow), Changed: ui.when(flow.changed) }),
      webhook && webhookCard(flow, webhook),
      el("div.columns.from-top", ui.card("Diagram", `Version ${shown.version}`, diagram(shown.document)), el("div.stack", textCard(shown), versionsCard(flow, versions.items))),
      runs.items.length > 0 && ui.card("Latest runs", ui.link("All its runs", "runs", { workspace, workflow: name }), runsTable(runs.items, { workspace })),
    ];
  }

  function versionsCard(flow, versions) {
    const { version: shown } = flow.shown;
    const compare = ({ version: other }) => other !== shown && here(`Compare with ${shown}`, { version: shown, against: other });
    const columns = [
      ["Version", (each) => [here(`Version ${each.version}`, { version: each.version }), " ", each.version === flow.version && ui.badge("good", "In force"), el("small", ui.when(each.published), each.by && ` by the key ${each.by}`)]],
      ["Actions", (each) => el("div.actions", compare(each), each.version !== flow.version && rollBackAction(flow, each.version)), "controls wide"],
    ];
    const table = (rows) => ui.table(columns, rows, (each) => each.version);
    const older = versions.slice(VERSIONS_UNFOLDED);
    return ui.card("Versions", null, table(versions.slice(0, VERSIONS_UNFOLDED)), older.length > 0 && el("details.older", el("summary", "Older versions"), table(older)));
  }

  return live(signal, load);
}

const textCard = ({ text }) => ui.card("Text", null, el("pre.source", { tabindex: 0 }, text.replaceAll("\t", "  ")));

function changes(...both) {
  const [older, newer] = both.sort((one, other) => one.version - other.version);
  return ui.card(`From version ${older.version} to ${newer.version}`, null, comparison(older.text, newer.text));
}

/** The address is folded away, since whoever sees it can start the flow. */
function webhookCard(flow, { url, trouble }) {
  const address = trouble ? el("p.fault", trouble) : ui.folded("Address", ui.block(new URL(url, location.href).href));
  return ui.card("Webhook", "Whoever has its address can start the flow", el("div.webhook", address, renewAction(flow)));
}
