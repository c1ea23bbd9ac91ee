// A run's steps, waits and events as bars on one time axis.

import { duration, relative } from "./format.js";
import { el, empty, runLink } from "./parts.js";

const TONES = { completed: "good", failed: "bad", retrying: "warn", running: "busy", waiting: "idle", abandoned: "plain" };
const ms = (moment) => new Date(moment).getTime();

export function timeline(run, recorded) {
  const moments = recorded.flatMap((span) => [span.started, span.ended]).filter(Boolean).map(ms);
  const latest = Math.max(ms(run.created), ...moments);
  const spans = [...recorded];
  // A wait for a signal or a lock is in the journal only once it ends, and so is a step's first attempt.
  if (!run.ended && run.status !== "NOT_STARTED" && recorded.every((span) => span.ended)) {
    const status = run.status === "RUNNING" ? "running" : "waiting";
    spans.push({ name: run.waiting_for ?? "executing", status, started: latest, failures: [] });
  }
  if (!spans.length) return empty("No steps", run.ended ? "It ended without recording any." : "It has not begun.");
  const first = Math.min(ms(run.created), ...moments);
  const end = Math.max(latest, ms(run.ended ?? Date.now()), first + 1);
  // A wait of days would squeeze the steps to nothing, so one that is still open takes at most a third of the axis.
  const last = run.ended ? end : Math.min(end, latest + Math.max(latest - first, 2) / 2);
  const share = (time) => `${(100 * time) / (last - first)}%`;

  function bar(classes, started, ended) {
    const [from, to] = [ms(started), ended ? ms(ended) : last];
    const style = { left: `min(${share(from - first)}, 100% - 4px)`, width: share(to - from) };
    return el(`span.bar.${classes}`, { style });
  }

  function row(span) {
    const tone = span.call || !span.ended ? TONES[span.status] : "busy";
    const seconds = ((span.ended ? ms(span.ended) : end) - ms(span.started)) / 1000;
    const until = span.until && `due ${relative(span.until)}`;
    const about = [span.kind, (span.call || !span.ended) && span.status, span.attempts > 1 && `${span.attempts} attempts`, until];
    const failure = span.failures.at(-1);
    return el(
      "li.bad",
      el("div", span.child_id ? runLink(run.workspace, span.child_id, span.name) : span.name, el("small", about.filter(Boolean).join(" · "))),
      el(
        "div.track",
        bar(span.ended ? tone : `${tone}.open`, span.started, span.ended),
        span.failures.map((each) => bar("bad", each.started, each.ended)),
      ),
      el("div.number.muted", (seconds > 0 || span.call) && duration(seconds)),
      failure && el("small", `Attempt ${failure.attempt}: ${failure.error.type || failure.error.code}: ${failure.error.message}`),
    );
  }

  const ticks = ["0", duration((last - first) / 2000), last < end ? "… now" : duration((last - first) / 1000)];
  const scale = el("li.scale", { "aria-hidden": true }, el("div", ticks.map((tick) => el("span", tick))));
  return el("ol.timeline", scale, spans.map(row));
}
