// The forms that a workspace's runs are waiting on.

import { get, within } from "../api.js";
import { frame, workspaceOf } from "../flows/frame.js";
import { named } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;

function formLink({ url, title }) {
  const address = url && new URL(url, location.href);
  const attributes = { href: address?.href, target: "_blank", rel: "noreferrer", "aria-description": title };
  return /^https?:$/.test(address?.protocol) && el("div.actions", el("a.button", attributes, "Open"));
}

export function formsTable(workspace, forms, withRuns = true) {
  const columns = [
    ["Form", (form) => [form.title, el("small", form.flow)]],
    ["Assignee", (form) => form.assignee && ui.link(named(form.assignee), "forms", { workspace, assignee: form.assignee }), "name"],
    ["Opened", (form) => ui.when(form.opened)],
    ["Expires", (form) => ui.when(form.expires)],
    withRuns && ["Run", (form) => ui.runLink(workspace, form.run_id), "wide"],
    ["Actions", formLink, "controls wide"],
  ];
  return ui.table(columns.filter(Boolean), forms, (form) => form.id);
}

export function forms({ parameters, caller, signal }) {
  const [workspace, { assignee, cursor }] = [workspaceOf(parameters, caller), parameters];

  async function load() {
    const page = await get(within(workspace, "/forms"), { assignee, cursor });
    const nothing = assignee ? ui.noMatch("forms", "forms", page) : ui.empty("No form is open", "One appears here while a run waits for its answer.");
    const list = page.items.length ? formsTable(workspace, page.items) : nothing;
    return [ui.card(null, null, list), ui.pager("forms", parameters, page.cursor)];
  }

  const fields = ui.field("Assignee", ui.input("assignee", assignee, { placeholder: "Anyone" }));
  return [frame("forms", workspace, caller, "Whoever has a form's link can answer it.", { fields }), live(signal, load)];
}
