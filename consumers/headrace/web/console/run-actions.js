// What can be done to one run. Each dialog reads the run again, since the page may be seconds behind it.

import { action } from "./actions.js";
import { download, get, path, post, send } from "./api.js";
import { cleanUpField } from "./bulk.js";
import { named, plural, shortened } from "./format.js";
import { checkedJson, textOf } from "./json.js";
import * as ui from "./parts.js";

const { el } = ui;
const MASK = '"**********"';

export const runPath = ({ workspace, run_id }) => path`/workspaces/${workspace}/runs/${run_id}`;

/** A run, with a short text in place of a large input or result. */
export const briefly = (run) => get(runPath(run), { brief: true });

const isLarge = (run, name) => /^\(a large value of [\d,]+ bytes\)$/.test(run[name]);

/** For a run whose input or result, as `name` says, is too large to show. */
export function downloadAction(run, name) {
  const plan = async () => ({
    about: `The file holds the run as JSON, with all of its ${name} in the field “${name}”.`,
    perform: () => download(runPath(run), `${run.run_id}.json`).then(() => "Downloaded"),
  });
  return isLarge(run, name) && el("p", action("Download", { title: `Download the ${name}`, small: true, plan }));
}

const stateOf = (run) => `The run is now ${ui.standing(run)[1].toLowerCase()}`;
export const jsonBox = (name, attributes) => el("textarea", { name, rows: 4, spellcheck: "false", autocapitalize: "none", ...attributes });

export function runActions(run, caller) {
  const button = (label, title, plan, danger) => action(label, { title, danger, plan: async (id) => plan(await briefly(run), id) });
  const name = named(run.run_id);
  return [
    !run.ended && button("Signal", `Signal ${name}`, signal),
    run.status === "FAILED" && button("Retry", `Retry ${name}?`, retry),
    button("Restart", `Restart ${name}?`, restart),
    !run.ended && button("Cancel run", `Cancel ${name}?`, cancel, true),
    run.ended && caller.manage && button("Delete", `Delete ${name}?`, remove, true),
  ];
}

export function forkAction(run, call) {
  const plan = async (id) => fork(await briefly(run), id, call);
  return action("Fork", { title: `Fork ${named(run.run_id)} from ${call}?`, small: true, plan });
}

function signal(run, id) {
  if (run.ended) return { about: `${stateOf(run)}, and takes no signal.` };
  const awaited = run.awaits_signals;
  const offered = awaited.length === 1 ? awaited[0] : null;
  const exact = (name) => (awaited.includes(name) ? name : (awaited.find((each) => each.trim() === name) ?? name));
  const unawaited = (name) => ui.notice("warn", "Not awaited", `The run does not await ${named(name)} now. The signal stays unread until it does.`);
  return {
    about: awaited.length ? el("p", "It awaits ", ui.commas(awaited.map((each) => el("code", named(each)))), ".") : "It awaits no signal now.",
    fields: [
      ui.field("Name", ui.input("name", offered, { required: true, list: "awaited" })),
      el("datalist", { id: "awaited" }, awaited.map((value) => el("option", { value }))),
      ui.field("Payload", jsonBox("payload", { required: true, autofocus: Boolean(offered) }), 'JSON, such as true or {"by": "amy"}. For none, write null.'),
    ],
    preview: ({ name }) => name && !awaited.includes(exact(name)) && unawaited(name),
    async perform(values) {
      const [name, payload] = [exact(values.name), checkedJson(values.payload, "The payload")];
      await post(`${runPath(run)}/signal`, `{"name": ${JSON.stringify(name)}, "payload": ${payload}}`, id);
      return `Sent ${named(name)} with the payload ${shortened(payload.replace(/\s*\n\s*/g, " "), 80)}. This page will show whether the run takes it.`;
    },
  };
}

function cancel(run, id) {
  if (run.ended) return { about: `${stateOf(run)}, so there is nothing to cancel.` };
  return {
    about: ["Children that it awaits are cancelled with it. Detached children go on.", "A cancelled run cannot be retried."],
    fields: cleanUpField(),
    perform: ({ force }) => post(`${runPath(run)}/cancel`, { force: Boolean(force) }, id).then(() => `Asked ${named(run.run_id)} to stop`),
  };
}

async function retry(run) {
  if (run.status !== "FAILED") return { about: `${stateOf(run)}. Only a failed run can be retried.` };
  const { no_retry } = await get(`${runPath(run)}/timeline`);
  if (no_retry) return { about: `It cannot be retried: ${no_retry}.` };
  return {
    about: "It goes on from where it failed. Steps that succeeded do not run again.",
    async perform() {
      // It may have been retried and have failed again, by someone else or by a request whose answer was lost.
      const now = await briefly(run);
      if (now.retries > run.retries) return `${named(run.run_id)} has been retried already. ${stateOf(now)}.`;
      await post(`${runPath(run)}/retry`);
      return `Retried ${named(run.run_id)}`;
    },
  };
}

function remove(run) {
  return {
    about: [
      "This removes the run with its input, history and result, and the children that it awaited. Its forks, restarts and detached children stay.",
      ui.notice("bad", "It cannot be undone", "Its id cannot be used again for about two weeks."),
    ],
    confirm: "Delete for good",
    async perform() {
      const here = location.hash;
      const { deleted } = await send("DELETE", runPath(run));
      if (location.hash === here) location.replace(ui.href("runs", { workspace: run.workspace }));
      if (!deleted) return `${named(run.run_id)} had been deleted already`;
      return `Deleted ${named(run.run_id)}${deleted > 1 ? ` and ${plural(deleted - 1, "run")} under it` : ""}`;
    },
  };
}

const newIdField = (run, verb, id) =>
  ui.field("Id of the new run", ui.input("run_id", `${[...run.run_id].slice(0, 56).join("")}-${verb}-${id.slice(0, 6)}`, { required: true }));

const original = (run) =>
  run.ended ? "This run stays as it is." : ui.notice("warn", "This run has not finished", "It is not cancelled, so both will go on.");

function started({ workspace, run_id, existed }) {
  const link = ui.runLink(workspace, run_id);
  return existed ? ui.notice("warn", "That run exists already", link, " was not started again.") : ui.notice("good", "Started", link);
}

function fork(run, id, call) {
  return {
    about: [`A new run, on today's code, reuses the results recorded before ${call}. It executes that call and the rest, with new idempotency keys.`, original(run)],
    fields: newIdField(run, "fork", id),
    perform: ({ run_id }) => post(`${runPath(run)}/fork`, { from_step: call, run_id }).then(started),
  };
}

function restart(run, id) {
  const box = jsonBox("input", { rows: 6, required: true });
  const kept = isLarge(run, "input") ? "its large value and secrets" : "secrets";
  const same = (box.defaultValue = textOf(run, "input", 2));
  return {
    about: ["A new run starts from the beginning, on today's code. Every step runs again, with new idempotency keys.", original(run)],
    fields: [newIdField(run, "restart", id), ui.field("Input", box, `JSON. If you leave it as it is, the new run gets the same input, ${kept} included.`)],
    async perform({ run_id, input }) {
      if (input !== same && same.includes(MASK) && input.includes(MASK)) {
        throw new Error("An edited input is sent as it is written. Put the secret's value in place of the asterisks.");
      }
      const edited = input === same ? "" : `, "input": ${checkedJson(input, "The input")}`;
      return started(await post(`${runPath(run)}/restart`, `{"run_id": ${JSON.stringify(run_id)}${edited}}`));
    },
  };
}
