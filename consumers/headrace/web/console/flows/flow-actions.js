// What can be done to a flow.

import { action } from "../actions.js";
import { get, post, send, sendYaml, within } from "../api.js";
import { named, plural } from "../format.js";
import { checkedJson } from "../json.js";
import * as ui from "../parts.js";
import { jsonBox } from "../run-actions.js";
import { comparison } from "./compare.js";
import { flowOrNull, flowPath } from "./frame.js";
import { samplesFor } from "./samples.js";

const { el } = ui;
const RUNS_STAY = "Runs that exist stay on their own version.";

export function startAction({ workspace, name }, caller, small = false) {
  async function plan(id) {
    const sample = caller.manage ? samplesFor((await get(flowPath(workspace, name))).shown.document).input : null;
    const box = jsonBox("input", { required: true, rows: 7 });
    box.defaultValue = JSON.stringify(sample, null, 2);
    return {
      about: "This is a real run, with all its effects.",
      fields: ui.field("Input", box, "JSON. For none, write null."),
      async perform({ input }) {
        const body = `{"workflow": ${JSON.stringify(name)}, "lane": "button", "input": ${checkedJson(input, "The input")}}`;
        const { run_id } = await post(within(workspace, "/runs"), body, id);
        return ui.notice("good", "Started", ui.runLink(workspace, run_id, "Go to the run"));
      },
    };
  }
  return action("Start", { title: `Start ${name}`, small, plan });
}

export function switchAction({ workspace, name, enabled }) {
  const label = enabled ? "Disable" : "Enable";
  const plan = () => ({
    about: enabled ? "Its triggers stop, and its starts are refused. Runs that exist go on." : "Its triggers and starts work again from now on.",
    perform: () => post(`${flowPath(workspace, name)}/${label.toLowerCase()}`).then(() => `${label}d ${name}`),
  });
  return action(label, { title: `${label} ${name}?`, plan });
}

export function deleteAction({ workspace, name }) {
  const plan = () => ({
    about: ["Its triggers stop, and it can no longer be started or rolled back. Runs that exist go on.", ui.notice("bad", "It cannot be undone", "To stop it for a while, disable it.")],
    repeating: "If it has gone, trying again will say that there is no such flow.",
    async perform() {
      await send("DELETE", flowPath(workspace, name));
      location.hash = ui.href("flows", { workspace });
      return `Deleted ${name}`;
    },
  });
  return action("Delete", { title: `Delete ${name}?`, danger: true, plan });
}

export function rollBackAction({ workspace, name, version: inForce }, version) {
  const target = flowPath(workspace, name);
  async function plan() {
    const [now, then] = await Promise.all([get(target), get(target, { version })]);
    if (now.version === version) return { about: `Version ${version} is in force already.` };
    return {
      about: [`Version ${version} takes the place of version ${now.version}. ${RUNS_STAY}`, comparison(now.shown.text, then.shown.text)],
      perform: () => post(`${target}/rollback`, { to: version }).then(() => `Version ${version} of ${name} is in force`),
    };
  }
  return action(version < inForce ? "Roll back" : "Put in force", { title: `Put version ${version} of ${name} in force?`, small: true, plan });
}

export function renewAction({ workspace, name }) {
  const plan = () => ({
    about: "The present address stops working. Give the new one to everything that calls it.",
    repeating: "Trying again makes yet another address. This page shows the one in force.",
    perform: () => post(`${flowPath(workspace, name)}/webhook/renew`).then(() => "The webhook has a new address"),
  });
  return action("Renew", { title: `Renew the address of ${name}?`, danger: true, small: true, plan });
}

/** `draft()` resolves to its `text`, `document` and `mistakes`, and the `name` and version that it is `based` on. */
export function publishAction(workspace, draft, published) {
  async function plan() {
    const { text, document, mistakes, trouble, name: edited, based } = await draft();
    if (trouble) throw new Error(trouble);
    if (mistakes.length) return { about: `The draft has ${plural(mistakes.length, "mistake")}. They are listed under its text.` };
    const { name } = document;
    const old = await flowOrNull(workspace, name);
    if (old && JSON.stringify(old.shown.document) === JSON.stringify(document)) {
      return { about: `It does the same as version ${old.version}, which is in force. A change of only comments or layout makes no version.` };
    }
    const warning = (...content) => ui.notice("warn", ...content);
    return {
      about: [
        old ? `This becomes version ${old.latest + 1} of ${name} in ${named(workspace)}. ${RUNS_STAY}` : `This makes the flow ${name} in ${named(workspace)}. Its triggers work at once.`,
        edited && edited !== name && warning("The name has changed", `The flow ${edited} stays as it is.`),
        old && edited !== name && warning("A flow has this name already", "This takes its place."),
        old && edited === name && old.version !== based && warning("The flow has changed since you began", `Version ${old.version} is in force now, and this takes its place.`),
        old && !old.enabled && el("p", "It stays disabled."),
        old && comparison(old.shown.text, text),
      ],
      async perform() {
        const { version } = await sendYaml("PUT", flowPath(workspace, name), text);
        published(name, text);
        return `Published version ${version} of ${name}`;
      },
    };
  }
  const button = action("Publish", { title: "Publish the draft?", plan });
  button.classList.add("primary");
  return button;
}
