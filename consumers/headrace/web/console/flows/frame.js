// What the pages about a workspace's flows share: which workspace, and the links between them.

import { get, path } from "../api.js";
import { named } from "../format.js";
import * as ui from "../parts.js";

const { el } = ui;
const LAST = "headrace.flows.workspace";
const TABS = { flows: "Flows", forms: "Open forms", secrets: "Secrets" };

export const flowPath = (workspace, name) => path`/workspaces/${workspace}/flows/${name}`;
export const trail = (workspace) => [ui.link("Flows", "flows", { workspace }), ` / ${named(workspace)}`];

/** An operator stays in the workspace that was last shown. */
export function workspaceOf(parameters, caller) {
  if (caller.workspace) return caller.workspace;
  if (parameters.workspace) sessionStorage.setItem(LAST, parameters.workspace);
  return sessionStorage.getItem(LAST) ?? "default";
}

/** Null if there is no such flow. */
export const flowOrNull = (workspace, name) => get(flowPath(workspace, name)).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

export function frame(page, workspace, caller, about, { actions, fields } = {}) {
  const tab = ([name, title]) => el("a", { href: ui.href(name, { workspace }), "aria-current": name === page && "page" }, title);
  const scope = !caller.workspace && ui.field("Workspace", ui.input("workspace", workspace, { required: true }));
  return [
    ui.heading(TABS[page], about, actions),
    caller.manage && el("nav.tabs", { "aria-label": "Flows" }, Object.entries(TABS).map(tab)),
    (scope || fields) && ui.filters(page, [scope, fields]),
  ];
}
