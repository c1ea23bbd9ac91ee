// A run's steps, waits and events as bars on one time axis, each with what it gave or why it failed.

import { duration, named, plural, relative, shortened } from "./format.js";
import { textOf } from "./json.js";
import { block, el, empty, folded, json, runLink } from "./parts.js";
import { forkAction } from "./run-actions.js";

const TONES = {
  completed: "good",
  failed: "bad",
  refused: "bad",
  retrying: "warn",
  unread: "warn",
  running: "busy",
  waiting: "idle",
  abandoned: "plain",
};
const ONE_LINE = 90;
const ATTEMPTS_UNFOLDED = 5;
const ms = (moment) => new Date(moment).getTime();

/** A payload on one line, which unfolds if there is more. The server sends only a `preview` of a large one. */
export function brief(label, holder, name) {
  const text = holder.preview ?? textOf(holder, name);
  const line = [label && el("span.muted", `${label} `), el("code", shortened(text, ONE_LINE))];
  if (text.length <= ONE_LINE) return el("div", line);
  return folded(line, holder.preview ? [block(`${text}…`), el("small", "Only the start of a larger value.")] : json(holder, name));
}

function fault(label, error) {
  const line = el("span.fault", `${label}: ${error.type || error.code}: ${error.message}`);
  return error.traceback ? folded(line, block(error.traceback)) : el("div", line);
}

function outcome(span) {
  const attempts = span.failures.map((each) => fault(span.kind === "step" ? `Attempt ${each.attempt}` : "Failed", each.error));
  const earlier = attempts.splice(0, attempts.length - ATTEMPTS_UNFOLDED);
  const gave = span.status === "completed" && ["step", "child"].includes(span.kind) && !span.detached;
  return [
    earlier.length > 0 && el("details.earlier", el("summary.muted", plural(earlier.length, "earlier attempt")), earlier),
    attempts,
    span.status === "running" && (span.progress ?? null) !== null && brief("Progress", span, "progress"),
    gave && brief("Result", span, "result"),
    ["signal", "update", "callback", "answer"].includes(span.kind) && brief("Payload", span, "payload"),
    span.error && fault(span.status === "refused" ? "Refused" : "Failed", span.error),
  ].flat().filter(Boolean);
}

function title({ workspace }, { kind, name, child_id }) {
  if (kind === "queued") return `queued ${name}`;
  if (kind === "fork") return ["forked from ", runLink(workspace, name)];
  return child_id ? runLink(workspace, child_id, name) : named(name);
}

function state({ kind, call, status, reused, detached }) {
  if (reused) return "reused";
  if (detached) return "detached";
  if (status === "unread") return "not awaited";
  if (status === "completed" && ["signal", "callback", "answer"].includes(kind)) return "received";
  // An event has no outcome of its own.
  return (call || !["completed", "failed"].includes(status)) && status;
}

function about(span) {
  const attempts = span.attempts > 1 && (span.status === "running" ? `attempt ${span.attempts}` : `${span.attempts} attempts`);
  return [!["queued", "fork"].includes(span.kind) && span.kind, state(span), span.by && `by ${span.by}`, attempts, span.until && `due ${relative(span.until)}`].filter(Boolean).join(" · ");
}

export function timeline(run, recorded) {
  // What a fork reused has its origin's times.
  const own = recorded.filter((span) => !span.reused);
  const moments = own.flatMap((span) => [span.started, span.ended]).filter(Boolean).map(ms);
  const latest = Math.max(ms(run.created), ...moments);
  const spans = [...recorded];
  // A wait for a signal or a lock is in the journal only once it ends, and a step only after its first second.
  if (!run.ended && run.status !== "NOT_STARTED" && own.every((span) => span.ended || span.status === "unread")) {
    const status = run.status === "RUNNING" && !run.waiting_for ? "running" : "waiting";
    spans.push({ name: run.waiting_for || "executing", status, started: latest, failures: [] });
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

  function track(span) {
    if (span.reused) return el("div.track.reused", "recorded by its origin");
    const tone = span.kind === "queued" ? "plain" : !span.call && span.status === "completed" ? "busy" : TONES[span.status];
    const failures = span.failures.map((each) => bar("bad", each.started, each.ended));
    return el("div.track", bar(span.ended ? tone : `${tone}.open`, span.started, span.ended), failures);
  }

  function row(span) {
    const seconds = ((span.ended ? ms(span.ended) : end) - ms(span.started)) / 1000;
    const details = outcome(span);
    return el(
      "li",
      { "data-key": span.call ?? `${span.kind} ${span.name}` },
      el("div.what", title(run, span), el("small", about(span))),
      track(span),
      el("div.number.muted", !span.reused && (seconds > 0 || span.call) && duration(seconds)),
      el("div.do", span.forkable && forkAction(run, span.call)),
      details.length > 0 && el("div.outcome", details),
    );
  }

  const ticks = ["0", duration((last - first) / 2000), last < end ? "… now" : duration((last - first) / 1000)];
  const scale = el("li.scale", { "aria-hidden": true }, el("div", ticks.map((tick) => el("span", tick))));
  return el("ol.timeline", scale, spans.map(row));
}
