// One run: why it waits or failed, its timeline and children, and what can be done about it.

import { action } from "../actions.js";
import { get, path, post } from "../api.js";
import { duration, relative, secondsBetween } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";
import { timeline } from "../timeline.js";
import { runsTable } from "./runs.js";

const { el } = ui;

export function run({ parameters: { workspace, id }, signal }) {
  if (!workspace || !id) return ui.empty("Which run?", ui.link("Choose one from the list", "runs"));
  const target = path`/workspaces/${workspace}/runs/${id}`;

  async function load() {
    const [run, history] = await Promise.all([get(target), get(`${target}/timeline`)]);
    const trail = [
      ui.link("Runs", "runs"),
      " / ",
      ui.link(workspace, "runs", { workspace }),
      " / ",
      ui.link(run.workflow, "runs", { workspace, workflow: run.workflow }),
    ];
    return [
      ui.heading([id, " ", ui.status(run.status)], trail, actions(run, target)),
      explanation(run),
      facts(run),
      ui.card("Timeline", history.truncated && "Only the end of a longer history", timeline(run, history.spans)),
      history.children.length > 0 && ui.card("Children", null, runsTable(history.children)),
      history.unread.length > 0 && unread(history),
      el(
        "div.columns",
        ui.card("Input", null, ui.json(run.input)),
        run.status === "COMPLETED" && ui.card("Result", null, ui.json(run.result)),
      ),
    ];
  }

  return live(signal, load);
}

function explanation(run) {
  if (run.error) {
    const title = run.error.type ? `${run.error.code} (${run.error.type})` : run.error.code;
    return ui.notice(run.status === "FAILED" ? "bad" : "plain", title, run.error.message);
  }
  const wake = run.due && secondsBetween(run.due) < -10 && el("small", `It is next due ${relative(run.due)}.`);
  return run.waiting_for && ui.notice(ui.STATUSES[run.status][0], "Waiting for", run.waiting_for, wake);
}

const facts = (run) =>
  ui.facts({
    Workflow: run.version ? `${run.workflow}, version ${run.version}` : run.workflow,
    Started: ui.when(run.created),
    Took: run.ended && duration(secondsBetween(run.created, run.ended)),
    Phase: run.phase,
    Parent: run.parent_id && ui.runLink(run.workspace, run.parent_id),
    Lane: run.lane,
    Worker: run.owner,
    "Delivery attempt": String(run.attempt),
    Retries: run.retries > 0 && String(run.retries),
    "Held or redirected for": run.reason,
  });

function unread({ unread, more_unread }) {
  const columns = [["Name", (mail) => mail.name], ["Kind", (mail) => mail.kind], ["Id", (mail) => mail.id, "wide"]];
  return ui.card("Unread mail", more_unread && "The first of more", ui.table(columns, unread));
}

function actions(run, target) {
  const retry = action("Retry", {
    title: `Retry ${run.run_id}?`,
    about: "It goes on from the step that failed. Steps that succeeded do not run again.",
    perform: () => post(`${target}/retry`).then(() => "The run is being retried"),
  });
  const signal = action("Signal", {
    title: `Signal ${run.run_id}`,
    about: "The run receives it once, now or when it next waits for that name.",
    fields: () => [
      ui.field("Name", el("input", { name: "name", required: true, spellcheck: "false" })),
      ui.field("Payload", el("textarea", { name: "payload", rows: 4, spellcheck: "false" }), "JSON. Empty means null."),
    ],
    perform: ({ name, payload }) => post(`${target}/signal`, signalBody(name, payload)).then(() => `Sent ${name}`),
  });
  const cleanUp = [["", "Let it clean up"], ["force", "Stop at once, without clean-up"]];
  const cancel = action("Cancel run", {
    title: `Cancel ${run.run_id}?`,
    about: "Its children are cancelled too. A cancelled run cannot be retried.",
    danger: true,
    fields: () => ui.field("Clean-up", ui.choice("force", cleanUp)),
    perform: ({ force }) => post(`${target}/cancel`, { force: Boolean(force) }).then(() => "The run was asked to stop"),
  });
  return run.status === "FAILED" ? retry : !run.ended && [signal, cancel];
}

// The payload is sent as it was typed, since parsing it here would round large numbers.
function signalBody(name, typed) {
  const payload = typed.trim() || "null";
  try {
    JSON.parse(payload);
  } catch (error) {
    throw new Error(`The payload is not JSON: ${error.message}`);
  }
  return `{"name": ${JSON.stringify(name)}, "payload": ${payload}}`;
}
