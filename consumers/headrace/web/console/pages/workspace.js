// One workspace: its limits, how long its runs are kept, and erasing it.

import { action } from "../actions.js";
import { get, post, within } from "../api.js";
import { counted, named, period } from "../format.js";
import { limitColumns } from "../limits.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { retentionAction, retentionIn, ruleFor, sourceOf } from "../retention.js";
import { erasureOf, workspaceWarning } from "../workspace-state.js";

const { el } = ui;
const MOST_COUNTED = 100_000;

export const runsLeft = ({ runs_left }) => `${counted(runs_left, MOST_COUNTED)} ${runs_left === 1 ? "run" : "runs"}`;

export function workspace({ parameters, caller, signal }) {
  const name = caller.workspace ?? parameters.workspace;
  if (!name) return ui.empty("Which workspace?", ui.link("Choose one from the list", "workspaces"));
  const its = (page) => ui.link(page, page, { workspace: name });
  const trail = () => [ui.link("Workspaces", "workspaces"), " / its ", its("runs"), ", ", its("workflows"), ", ", its("flows"), " and ", its("locks")];
  const heading = (badge, actions) => ui.heading([named(name), " ", badge], trail(), actions);

  async function load() {
    const erasure = await erasureOf(name);
    if (erasure.closed) return [heading(ui.badge("bad", "Closed"), erasure.erased && !caller.workspace && reopen(name)), progress(erasure, caller)];
    const [limits, retention, warning] = await Promise.all([get(within(name, "/limits")), retentionIn(name), workspaceWarning(name)]);
    const whose = ["Whose", (row) => (row.custom ? "Its own" : "The fleet's")];
    return [
      heading(null, caller.manage && erase(name, caller)),
      warning,
      ui.card("Limits", null, ui.table([whose, ...limitColumns(caller)], [limits], () => name)),
      ui.card("Retention", "How long finished runs are kept", rules(name, retention, caller)),
    ];
  }

  return live(signal, load);
}

function rules(name, retention, caller) {
  const workflows = [null, ...new Set(retention.rules.map((rule) => rule.workflow).filter(Boolean).sort())];
  const rule = (workflow) => ruleFor(retention, name, workflow);
  const title = (workflow) => (workflow ? named(workflow) : workflows.length > 1 ? "Every other workflow" : "Every workflow");
  const columns = [
    ["Workflow", title],
    ["Kept for", (workflow) => period(rule(workflow).seconds)],
    ["Set by", (workflow) => sourceOf(rule(workflow)), "wide"],
    caller.manage && ["Actions", (workflow) => el("div.actions", retentionAction("Set retention", name, workflow)), "controls wide"],
  ];
  return ui.table(columns.filter(Boolean), workflows, (workflow) => workflow);
}

function progress(erasure, caller) {
  if (erasure.erased) {
    const next = caller.workspace ? "until an operator reopens it" : "until you reopen it";
    return ui.notice("plain", "Erased", `Nothing of it is left. It takes no runs or mail ${next}.`);
  }
  const left = erasure.runs_left ? `${runsLeft(erasure)} left.` : "Its runs are gone, and the rest is being removed.";
  return ui.notice("warn", "Erasing", el("progress", { "aria-label": "Erasing" }), left, el("small", "Workers do it, so it goes on if you leave this page, and waits while none is running."));
}

function erase(name, caller) {
  const plan = async () => ({
    about: [
      `This stops all its runs, with no clean-up, and removes them. It has ${runsLeft(await erasureOf(name))} now.`,
      "Its mail, locks, limits, switches, schedules, API keys and encryption key are removed too.",
      "The workspace then takes no runs until an operator reopens it.",
      ui.notice("bad", "It cannot be undone", caller.workspace && "Your own key is removed too, so you will be signed out."),
    ],
    fields: ui.field(el("span", "Type ", el("b", named(name)), " to confirm"), ui.input("confirm", null, { required: true })),
    confirm: "Erase for good",
    async perform({ confirm }) {
      if (confirm !== name.trim()) throw new Error(`That is not the workspace's name, ${named(name)}.`);
      const { erased } = await post(within(name, "/erasure"), { confirm: name });
      return erased ? `Erased ${named(name)}` : `Closed ${named(name)}, and began to erase it`;
    },
  });
  return action("Erase", { title: `Erase the workspace ${named(name)}?`, danger: true, plan });
}

function reopen(name) {
  const plan = () => ({
    about: "It takes new runs again, with the fleet's limits. Nothing that was erased comes back, and it needs new API keys.",
    perform: () => post(within(name, "/reopen")).then(() => `Reopened ${named(name)}`),
  });
  return action("Reopen", { title: `Reopen the workspace ${named(name)}?`, plan });
}
