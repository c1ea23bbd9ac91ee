// A workspace's secrets. Their values go in, and never come back.

import { action } from "../actions.js";
import { get, path, send, within } from "../api.js";
import { frame, workspaceOf } from "../flows/frame.js";
import { named } from "../format.js";
import { live } from "../live.js";
import * as ui from "../parts.js";

const { el } = ui;
const secretPath = (workspace, name) => path`/workspaces/${workspace}/secrets/${name}`;

export function secrets({ parameters, caller, signal }) {
  const workspace = workspaceOf(parameters, caller);
  const columns = [
    ["Name", (secret) => el("code", secret.name)],
    ["May go to", (secret) => secret.hosts.join(", "), "wide"],
    ["Changed", (secret) => ui.when(secret.changed)],
    ["Actions", (secret) => el("div.actions", setAction(workspace, secret), deleteAction(workspace, secret)), "controls wide"],
  ];

  async function load() {
    const { items } = await get(within(workspace, "/secrets"));
    const nothing = ui.empty(`${named(workspace)} has no secrets`, ["An HTTP step uses one as ", el("code", "${{ secrets.NAME }}"), "."]);
    return ui.card(null, null, items.length ? ui.table(columns, items, (secret) => secret.name) : nothing);
  }

  const about = "Values that HTTP steps send to the hosts that you list. Nobody can read one back.";
  return [frame("secrets", workspace, caller, about, { actions: setAction(workspace) }), live(signal, load)];
}

function setAction(workspace, secret) {
  async function plan() {
    const { items } = await get(within(workspace, "/secrets"));
    const naming = { required: true, pattern: "\\s*[A-Za-z_]\\w*\\s*", title: "Letters, digits and _, with no digit first" };
    return {
      about: secret && "Steps use the new value from their next request on.",
      fields: [
        !secret && ui.field("Name", ui.input("name", null, naming)),
        ui.field("Value", ui.input("value", null, { type: "password", required: true, autocomplete: "new-password" }), "Spaces around it are dropped."),
        ui.field("Hosts", ui.input("hosts", secret?.hosts.join(", "), { required: true }), "Where it may be sent, such as api.example.com. Put commas between several."),
      ],
      preview: ({ name }) => items.some((each) => each.name === name) && ui.notice("warn", "It exists already", "Saving replaces its value and hosts."),
      confirm: "Save",
      perform: ({ name = secret.name, value, hosts }) =>
        send("PUT", secretPath(workspace, name), { value, hosts: hosts.split(/[\s,;]+/).filter(Boolean) }).then(() => `Saved the secret ${name}`),
    };
  }
  return action(secret ? "Replace" : "New secret", { title: secret ? `Replace ${secret.name}` : "A new secret", small: Boolean(secret), plan });
}

function deleteAction(workspace, { name }) {
  const plan = () => ({
    about: "Steps that use it will fail, in runs that exist too. Its value cannot be brought back.",
    perform: () => send("DELETE", secretPath(workspace, name)).then(() => `Deleted the secret ${name}`),
  });
  return action("Delete", { title: `Delete the secret ${name}?`, danger: true, small: true, plan });
}
