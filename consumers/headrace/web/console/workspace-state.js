// Whether a workspace is closed or has no runs. Its name may be any text, so a mistyped one is otherwise just empty.

import { get, within } from "./api.js";
import { named } from "./format.js";
import { link, notice } from "./parts.js";

export const erasureOf = (workspace) => get(within(workspace, "/erasure"));

export const workspaceLink = (workspace, text = named(workspace)) => link(text, "workspace", { workspace });

/** A notice, or nothing for a workspace that is in use, and for none. */
export async function workspaceWarning(workspace) {
  if (!workspace) return null;
  const [{ closed }, runs] = await Promise.all([erasureOf(workspace), get(within(workspace, "/runs"), { limit: 1 })]);
  if (closed) return notice("bad", `The workspace ${named(workspace)} is closed`, "It takes no runs. ", workspaceLink(workspace, "See its erasure"));
  const unused = !runs.items.length && !runs.cursor;
  return unused && notice("warn", `The workspace ${named(workspace)} has no runs`, "Names are exact, capitals included. ", link("Search the workspaces", "workspaces", { search: workspace.trim() }));
}
