// A run's open hooks, and the dialog that answers one.

import { action } from "./actions.js";
import { get, path, post } from "./api.js";
import { count, named } from "./format.js";
import { checkedJson } from "./json.js";
import * as ui from "./parts.js";
import { jsonBox } from "./run-actions.js";

const { el } = ui;
const HOOKS_SHOWN = 50;

/** It is folded away, since whoever sees it can answer the hook. */
const address = ({ url, token }) => ui.folded(url ? "Address" : "Token", el("code", url ?? token));

function answerAction(target, hook) {
  async function plan(id) {
    const { items } = await get(`${target}/hooks`);
    const now = items.find((each) => each.token === hook.token);
    if (!now) return { about: "The hook has been closed, or its run has ended." };
    return {
      about: [
        now.awaited ? "The run is waiting for this callback." : "The run is not waiting for it now. The callback stays unread until it does.",
        now.schema && ui.folded("Its type, as a JSON Schema", ui.json(now, "schema")),
      ],
      fields: ui.field("Payload", jsonBox("payload", { required: true }), 'JSON, such as true or {"by": "amy"}. For none, write null.'),
      confirm: "Send",
      perform: ({ payload }) => post(path`/hooks/${hook.token}`, checkedJson(payload, "The payload"), id).then(() => `Answered ${named(hook.name)}`),
    };
  }
  // An unsettled dialog is found again by its title, and several hooks may have one name.
  return action("Answer", { title: `Answer ${named(hook.name)} (${hook.token.slice(0, 4)}…)`, small: true, plan });
}

export function hooksCard(target, { items, trouble }) {
  if (!trouble && !items.length) return null;
  const columns = [
    ["Name", (hook) => named(hook.name)],
    ["State", (hook) => (hook.awaited ? ui.badge("idle", "Awaited") : ui.badge("plain", "Open"))],
    ["Opened", (hook) => ui.when(hook.opened)],
    ["Reached by", address, "wide"],
    ["Actions", (hook) => el("div.actions", answerAction(target, hook)), "controls wide"],
  ];
  const note = items.length > HOOKS_SHOWN && `The oldest ${count(HOOKS_SHOWN)} of ${count(items.length)}`;
  return ui.card("Open hooks", note, trouble ?? ui.table(columns, items.slice(0, HOOKS_SHOWN), (hook) => hook.token));
}
