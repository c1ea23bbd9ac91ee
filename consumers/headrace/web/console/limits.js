// A workspace's limits: what is left of them, and the dialogs that change them.

import { action } from "./actions.js";
import { get, path, send, within } from "./api.js";
import { count, counted, named, relative } from "./format.js";
import * as ui from "./parts.js";

const { el } = ui;

/** The columns that follow a workspace's name. */
export const limitColumns = (caller) =>
  [
    ["Soft limit", (row) => allowance(row.soft, row.soft_left, "tokens"), "wide"],
    ["Hard limit", (row) => allowance(row.hard, row.hard_left, "starts", row.hard_resets), "wide"],
    ["Held", (row) => ui.figure(row.held, "runs", { workspace: row.workspace, status: "NOT_STARTED" }, counted(row.held)), "number"],
    !caller.workspace && ["Actions", (row) => el("div.actions", actions(row)), "controls wide"],
  ].filter(Boolean);

function allowance(rate, left, noun, resets) {
  if (left === null) return el("span.muted", "unlimited");
  const max = parseInt(rate);
  const meter = el("meter", { max, value: left, low: max / 10, high: max / 3, optimum: max, "aria-label": `${noun} left` });
  return [meter, `${count(left)} ${noun} left`, el("small", `of ${rate}`, resets && `, resets ${relative(resets)}`)];
}

function actions({ workspace, custom }) {
  const [name, target] = [named(workspace), path`/limits/${workspace}`];
  const read = () => get(within(workspace, "/limits"));
  const saved = ({ soft, hard }) => `The limits of ${name} are now: soft ${soft}, hard ${hard}`;

  async function edit() {
    const shown = await read();
    const rate = (limit) => ui.input(limit, shown[limit], { required: true });
    return {
      about: "A rate such as 10/s, 100/min, 5000/h or 20000/d, or unlimited.",
      fields: [ui.field("Soft limit", rate("soft"), "Past it, new runs are held."), ui.field("Hard limit", rate("hard"), "Past it, new runs fail.")],
      async perform(values) {
        // Sending a limit that is already in force would pin the fleet's value to this workspace.
        const now = await read();
        const edited = Object.entries(values).filter(([limit, value]) => value !== now[limit]);
        return saved(edited.length ? await send("PATCH", target, Object.fromEntries(edited)) : now);
      },
    };
  }

  async function reset() {
    const { fleet_soft, fleet_hard } = await read();
    return {
      about: `It goes back to the fleet's limits: soft ${fleet_soft}, hard ${fleet_hard}. What it has used stays used.`,
      perform: () => send("DELETE", target).then(saved),
    };
  }

  return [
    custom && action("Reset", { title: `Reset the limits of ${name}?`, plan: reset }),
    action("Set limits", { title: `Limits of ${name}`, plan: edit }),
  ];
}
