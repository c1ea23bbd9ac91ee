// A workspace's flows, and the drafts that this browser has of them.

import { get, within } from "../api.js";
import { TRIGGERS } from "../flows/diagram.js";
import { draftsOf } from "../flows/drafts.js";
import { startAction } from "../flows/flow-actions.js";
import { frame, workspaceOf } from "../flows/frame.js";
import { named, shortened } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { workspaceWarning } from "../workspace-state.js";

const { el } = ui;

export const stateOf = (flow) => (flow.enabled ? ui.badge("good", "Enabled") : ui.badge("warn", "Disabled"));
export const triggersOf = (flow) => [...new Set(flow.triggers)].map((kind) => TRIGGERS[kind] ?? kind).join(", ") || "By name";

export function flows({ parameters, caller, signal }) {
  const workspace = workspaceOf(parameters, caller);
  const title = ({ name }) => (caller.manage ? ui.link(name, "flow", { workspace, name }) : name);
  const columns = [
    ["Flow", (flow) => [title(flow), el("small", shortened(flow.description, 140))]],
    ["State", stateOf],
    ["Started by", triggersOf],
    ["Version", (flow) => flow.version, "number"],
    ["Changed", (flow) => ui.when(flow.changed)],
    ["Runs", (flow) => ui.link("Its runs", "runs", { workspace, workflow: flow.name })],
    ["Actions", (flow) => flow.enabled && el("div.actions", startAction(flow, caller, true)), "controls"],
  ];
  const draftColumns = [
    ["Draft", ({ name }) => ui.link(name || "A new flow", "flow-editor", { workspace, name })],
    ["Changed", (draft) => ui.when(draft.changed)],
  ];

  async function load() {
    const { items } = await get(within(workspace, "/flows"));
    const warning = !items.length && !caller.workspace && (await workspaceWarning(parameters.workspace));
    const drafts = caller.manage ? draftsOf(workspace) : [];
    const advice = caller.manage ? ["Write one here, or publish a file with ", el("code", "headrace flows publish"), "."] : "Publishing one needs a key made with --manage.";
    return [
      warning,
      ui.card(null, null, items.length ? ui.table(columns, items, (flow) => flow.name) : ui.empty(`${named(workspace)} has no flows`, advice)),
      drafts.length > 0 && ui.card("Drafts", "Kept in this browser", ui.table(draftColumns, drafts, (draft) => draft.name)),
    ];
  }

  const actions = caller.manage && el("a.button.primary", { href: ui.href("flow-editor", { workspace }) }, "New flow");
  return [frame("flows", workspace, caller, "Workflows that a workspace publishes itself, with no deploy.", { actions }), live(signal, load)];
}
