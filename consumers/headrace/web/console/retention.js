// How long finished runs are kept, and the dialog that changes it.

import { action } from "./actions.js";
import { get, send, within } from "./api.js";
import { named, period } from "./format.js";
import * as ui from "./parts.js";

const UNITS = { h: 3600, d: 86_400 };

export const retentionIn = (workspace) => get(within(workspace, "/retention"));

export const scopeOf = ({ workspace, workflow }) =>
  `${workflow ? named(workflow) : "every workflow"} in ${workspace ? named(workspace) : "every workspace"}`;

const ruleAt = (rules, workspace, workflow) => rules.find((rule) => rule.workspace === workspace && rule.workflow === workflow);

/** The most specific rule that holds for a workspace and a workflow, either of which may be null. */
export function ruleFor({ rules, default_seconds }, workspace, workflow) {
  const found = ruleAt(rules, workspace, workflow) ?? ruleAt(rules, workspace, null) ?? ruleAt(rules, null, workflow);
  return found ?? { workspace: null, workflow: null, seconds: default_seconds };
}

export const sourceOf = (rule) => (rule.workspace || rule.workflow ? `the rule for ${scopeOf(rule)}` : "the fleet's default");

/** Rules that hold for some of these runs, and outrank a rule for all of them. */
function exceptions(rules, workspace, workflow) {
  if (workspace && workflow) return [];
  const outranks = (rule) => (workspace ? rule.workflow : !rule.workflow || rule.workflow === workflow);
  return rules.filter((rule) => rule.workspace && outranks(rule));
}

export function retentionAction(label, workspace, workflow) {
  const scope = scopeOf({ workspace, workflow });

  async function plan() {
    const retention = await retentionIn(workspace);
    const [own, now] = [ruleAt(retention.rules, workspace, workflow), ruleFor(retention, workspace, workflow)];
    const others = retention.rules.filter((rule) => rule !== own);
    const fallback = ruleFor({ ...retention, rules: others }, workspace, workflow);
    // A workspace's rule takes the place of these, and they come back when it is removed.
    const outranked = workflow ? [] : others.filter((rule) => !rule.workspace && !ruleAt(others, workspace, rule.workflow));
    const unaffected = exceptions(others, workspace, workflow);
    const unit = own && own.seconds % UNITS.d ? "h" : "d";
    const listed = (rules) => rules.map((rule) => `${scopeOf(rule)} (${period(rule.seconds)})`).join("; ");

    function preview({ amount, unit }) {
      const seconds = amount ? Math.round(amount * UNITS[unit]) : fallback.seconds;
      if (amount && seconds < UNITS.h) return ui.notice("bad", "The least is 1 hour");
      const before = own ? [now] : [now, ...outranked];
      const after = amount ? [{ seconds }] : [fallback, ...outranked];
      const shorter = Boolean(amount || own) && after.some((next) => before.some((last) => next.seconds < last.seconds));
      return ui.notice(
        shorter ? "bad" : "plain",
        amount ? `They will be kept for ${period(seconds)}` : `With no rule here they are kept for ${period(seconds)}, by ${sourceOf(fallback)}`,
        outranked.length > 0 && `${amount ? "That replaces" : "Except for"} ${listed(outranked)}. `,
        shorter && "That is shorter: runs that ended longer ago are deleted within a minute, for good.",
      );
    }

    async function perform({ amount, unit }) {
      const keep = amount ? `${Number(amount)}${unit}` : null;
      const rule = ruleFor(await send("PUT", within(workspace, "/retention"), { workflow, keep }), workspace, workflow);
      return `Finished runs of ${scope} are kept for ${period(rule.seconds)}`;
    }

    const amount = ui.input("amount", own && own.seconds / UNITS[unit], { type: "number", min: 0, step: "any", placeholder: "No rule" });
    return {
      about: [
        `Finished runs are now kept for ${period(now.seconds)}, by ${sourceOf(now)}.`,
        unaffected.length > 0 && `These keep their own rules: ${listed(unaffected)}.`,
      ],
      fields: ui.el("div.pair", ui.field("Keep for", amount, "Empty removes the rule."), ui.field("Unit", ui.choice("unit", [["h", "hours"], ["d", "days"]], unit))),
      confirm: "Save",
      preview,
      perform,
    };
  }

  return action(label, { title: `Retention of ${scope}`, plan });
}
