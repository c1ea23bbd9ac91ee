// Changes of many things at once. Each is counted first, and the server holds it to those that were counted.

import { action } from "./actions.js";
import { get, post, within } from "./api.js";
import { count, named, plural } from "./format.js";
import * as ui from "./parts.js";
import { splitTag, tagText } from "./tags.js";

const { el } = ui;

export const ONLY_THOSE = "Any that arrive after this count are left alone.";

export const cleanUpField = () =>
  ui.field("Clean-up", ui.choice("force", [["", "Let it clean up"], ["force", "Stop at once, with none"]]), "Finally blocks and compensations.");

/** What a bulk change did, out of the `agreed` number. Anything short of all stays in the dialog, with the reasons. */
export function bulkOutcome(sentence, agreed, { done, refused, refusals }) {
  if (done === agreed) return sentence;
  const rest = agreed - done - refused;
  const reason = ({ id, workspace, reason }) => el("li", el("b", workspace ? `${workspace} / ${id}` : id), `: ${reason}`);
  return [
    ui.notice(
      "warn",
      `${sentence}, of ${count(agreed)}`,
      refused > 0 && `${count(refused)} refused${refusals.length < refused ? `; here are the first ${refusals.length}` : ""}. `,
      rest > 0 && `${count(rest)} had been dealt with, or no longer matched.`,
    ),
    refused > 0 && el("ul.reasons", refusals.map(reason)),
  ];
}

const VERBS = {
  cancel: {
    label: "Cancel",
    statuses: ["NOT_STARTED", "ENQUEUED", "RUNNING", "WAITING"],
    noun: "unfinished run",
    about: "Children that they await are cancelled with them. A cancelled run cannot be retried.",
    did: (runs) => `Asked ${runs} to stop`,
  },
  retry: {
    label: "Retry",
    statuses: ["FAILED"],
    noun: "failed run",
    about: "Each goes on from where it failed. Steps that succeeded do not run again.",
    did: (runs) => `Retried ${runs}`,
  },
  restart: {
    label: "Restart",
    statuses: ["COMPLETED", "FAILED", "CANCELLED"],
    noun: "finished run",
    about: "Each gets a new run with the same input, in which every step runs again. The old runs stay as they are.",
    did: (runs) => `Restarted ${runs}`,
  },
};

function described(workspace, { workflow, status, error_code, tag = [] }) {
  const parts = [
    workspace ? `workspace ${named(workspace)}` : "every workspace",
    workflow && `workflow ${named(workflow)}`,
    status && `status ${ui.STATUSES[status][1]}`,
    error_code && `error code ${named(error_code)}`,
    tag.map((each) => `tag ${tagText(splitTag(each))}`),
  ];
  return parts.flat().filter(Boolean).join(", ");
}

/** The buttons for the runs that match `filter`, which has the parameters of the API's list. */
export function bulkActions(workspace, filter) {
  const { workflow, status, error_code, tag } = filter;
  const body = { workflow, status: status && [status], error_code, tags: tag && Object.fromEntries(tag.map(splitTag)) };
  if (!Object.values(body).some(Boolean)) body.all = true;

  function button([verb, { label, statuses, noun, about, did }]) {
    async function plan() {
      const { count: agreed, bound } = await get(within(workspace, "/run-count"), { ...filter, to: verb });
      const matching = ui.notice("plain", `${plural(agreed, noun)} ${agreed === 1 ? "matches" : "match"}`, described(workspace, filter));
      if (!agreed) return { about: [matching, `There is nothing to ${verb}.`] };
      const completedToo = verb === "restart" && !status && !error_code && "That includes those that completed.";
      return {
        about: [matching, completedToo, about, ONLY_THOSE],
        fields: verb === "cancel" && cleanUpField(),
        confirm: `${label} ${plural(agreed, "run")}`,
        async perform({ force }) {
          const result = await post(within(workspace, `/bulk/${verb}`), { ...body, bound, force: force ? true : undefined });
          return bulkOutcome(did(plural(result.done, "run")), agreed, result);
        },
      };
    }
    const applies = (!status || statuses.includes(status)) && !(error_code && verb === "cancel");
    return applies && action(`${label} matching`, { title: `${label} the matching runs?`, danger: verb === "cancel", plan });
  }

  return Object.entries(VERBS).map(button);
}
