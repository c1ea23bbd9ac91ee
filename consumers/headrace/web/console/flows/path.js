// The path of a run or a trial, drawn on its flow's diagram with each step's values.

import { get } from "../api.js";
import { count } from "../format.js";
import * as ui from "../parts.js";
import { diagram } from "./diagram.js";

const { el } = ui;
const OUTCOMES = {
  completed: ["good", "Done"],
  failed: ["bad", "Failed"],
  running: ["busy", "In progress"],
  cancelled: ["plain", "Cancelled"],
  skipped: ["plain", "Skipped"],
};

export const shownValue = (shown) => (shown.preview ? [ui.block(`${shown.preview}…`), el("small", "Only the start of a larger value.")] : ui.json(shown, "value"));

function values({ arguments: given, result, error, status }) {
  const parts = [
    given && [el("small", "Given"), shownValue(given)],
    result && [el("small", "Gave"), shownValue(result)],
    error && el("p.fault", `${error.code}: ${error.message}`),
  ];
  return parts.some(Boolean) ? parts : el("small", status === "skipped" ? "Its condition was false." : "No values to show.");
}

function marks({ counts, visits }, isAssumed) {
  const times = Object.values(counts).reduce((total, each) => total + each);
  const badges = Object.entries(counts).map(([status, number]) => ui.badge(OUTCOMES[status][0], OUTCOMES[status][1] + (times > 1 ? ` ×${count(number)}` : "")));
  const title = ({ rounds, status }, index) => `${rounds.length ? `Index ${rounds.join(", ")}` : `Attempt ${index + 1}`}: ${OUTCOMES[status][1].toLowerCase()}`;
  const each = (visit, index) => el("details", { open: visit.status === "failed" }, el("summary", title(visit, index)), values(visit));
  const inside = [
    isAssumed && el("small", "Its value was made up, since the samples have none for it."),
    times > 1 ? visits.map(each) : values(visits[0]),
    times > visits.length && el("small", `${count(visits.length)} of ${count(times)} are shown.`),
  ];
  const state = ["failed", "running", "completed", "cancelled", "skipped"].find((status) => counts[status]);
  return { state, badge: el("span.badges", isAssumed && ui.badge("warn", "Made up"), badges), inside, open: state === "failed" };
}

export function pathDiagram({ document, steps, assumed = [] }, status) {
  const reached = new Map(steps.map((step) => [step.place, step]));
  const unreached = { state: "unreached", badge: el("span.unseen", "Not reached") };
  const mark = (place) => (reached.has(place) ? marks(reached.get(place), assumed.includes(reached.get(place).id ?? place)) : unreached);
  return diagram(document, mark, status === "COMPLETED" ? {} : { ...unreached, state: "end.unreached" });
}

/** A path takes a replay, so the page does not wait for it, and asks again only when the run has moved. */
export function pathCard(target) {
  let path, trouble, askedFor, asking;

  async function ask() {
    try {
      [path, trouble] = [await get(`${target}/path`), null];
      dispatchEvent(new Event("refresh"));
    } catch (error) {
      trouble = error.message;
      if (!error.status || error.status === 503) askedFor = null;
    }
    asking = null;
  }

  return (run, spans) => {
    const position = JSON.stringify([run.status, run.waiting_for, run.retries, spans.map((span) => [span.call, span.status])]);
    if (position !== askedFor && !asking) [askedFor, asking] = [position, ask()];
    const partial = path?.whole === false && el("p.fault", "The run went further than this. Its timeline has the rest.");
    const content = path ? pathDiagram(path, run.status) : !trouble && el("p.muted", "Loading…");
    return ui.card("Path", "Open a step for its values", trouble && el("p.fault", trouble), partial, content);
  };
}
