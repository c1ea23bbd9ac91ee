// The dialogs for when a workflow floods: pause, resume, enable and purge.

import { action } from "./actions.js";
import { get, path, post, within } from "./api.js";
import { ONLY_THOSE, bulkOutcome } from "./bulk.js";
import { clock, named, plural } from "./format.js";
import * as ui from "./parts.js";
import { workspaceWarning } from "./workspace-state.js";

const PAUSES = [["", "Until it is resumed"], ["300", "5 minutes"], ["3600", "1 hour"], ["86400", "1 day"]];
// What each verb ends: `state` is the field that says so.
const ENDS = {
  resume: { label: "Resume", did: "Resumed", state: "paused", effect: "Its held runs are released, oldest first, as the limits allow." },
  enable: { label: "Enable", did: "Enabled", state: "disabled", effect: "New runs start again." },
};

export const where = (workspace) => (workspace ? `in ${named(workspace)}` : "in every workspace");

export const listed = (workspaces, partial) => workspaces.map(named).join(", ") + (partial && workspaces.length >= 100 ? " and more" : "");

export function switchActions(row, workspace) {
  const name = named(row.workflow);
  const change = (verb, body) => post(path`/workflows/${row.workflow}/${verb}`, { workspace, ...body });
  const button = (label, plan, danger) => action(label, { title: `${label} ${name} ${where(workspace)}?`, danger, plan });

  async function switches() {
    const { items } = await get(within(workspace, "/workflows"), { search: row.workflow });
    return items.find((each) => each.workflow === row.workflow) ?? row;
  }

  const pause = async () => ({
    about: ["New runs are held, and none is lost. Those that have begun go on, and so do their children.", await workspaceWarning(workspace)],
    fields: ui.field("For how long", ui.choice("seconds", PAUSES)),
    repeating: "Trying again is safe. A timed pause then counts from that moment.",
    async perform({ seconds }) {
      const { paused_until } = await change("pause", { seconds: Number(seconds) || null });
      const until = paused_until ? `${new Date(paused_until).toLocaleDateString()} ${clock(paused_until)}` : "it is resumed";
      return `Paused ${name} ${where(workspace)}, until ${until}`;
    },
  });

  const end = (verb) => async () => {
    const [{ did, state, effect }, now] = [ENDS[verb], await switches()];
    const [everywhere, own] = [now[`${state}_everywhere`], now[`${state}_in`]];
    const others = listed(own, now.workspaces_partial);
    const wider = ui.el("p", `It is ${state} in every workspace, and stays so here until `, ui.link("that is ended", "workflows", { search: row.workflow }), ".");
    if (!everywhere && !own.length) return { about: `It is no longer ${state}.` };
    if (workspace && !own.length) return { about: wider };

    async function perform({ own }) {
      const after = await change(verb, { keep_own: own === "keep" });
      if (workspace) return after[state] ? `${name} is still ${state} in every workspace` : `${did} ${name} ${where(workspace)}`;
      if (after[`${state}_in`].length) return `${did} ${name}, except in ${listed(after[`${state}_in`], after.workspaces_partial)}`;
      return `${did} ${name} in every workspace${after.ended_in.length ? `, including ${listed(after.ended_in, true)}` : ""}`;
    }

    if (workspace) return { about: everywhere ? ["This ends only the workspace's own switch.", wider] : effect, perform };
    if (!everywhere) return { about: [`It is ${state} only in ${others}. This ends that.`, effect], perform };
    // With none to name, a workspace that gets a switch while the dialog is open keeps it.
    if (!own.length) return { about: effect, perform: () => perform({ own: "keep" }) };
    const choice = ui.choice("own", [["keep", `Leave them ${state}`], ["end", `${ENDS[verb].label} them too`]]);
    return { about: [effect, `It is also ${state} separately in ${others}.`], fields: ui.field("Those workspaces", choice), perform };
  };

  async function purge() {
    const { count, bound } = await get(within(workspace, "/run-count"), { workflow: row.workflow, status: "NOT_STARTED" });
    if (!count) return { about: "No run is held any longer." };
    return {
      about: [`This cancels ${plural(count, "held run")}. It cannot be undone.`, ONLY_THOSE],
      confirm: `Purge ${plural(count, "run")}`,
      async perform() {
        const result = await change("purge", { bound });
        return bulkOutcome(`Cancelled ${plural(result.done, "held run")}`, count, result);
      },
    };
  }

  const ending = ([verb, { label, state }]) => (row[state] || row[`${state}_in`].length > 0) && button(label, end(verb));
  return [row.held > 0 && button("Purge", purge, true), Object.entries(ENDS).map(ending), !row.paused && button("Pause", pause)];
}
