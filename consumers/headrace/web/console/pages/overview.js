// LAG and throughput: of every lane, or of one lane's partitions.

import { get } from "../api.js";
import { chart } from "../chart.js";
import { count, counted, duration, named, plural, sum } from "../format.js";
import { live } from "../live.js";
import { badge, card, commas, el, empty, figure, heading, link, notice, table, tile } from "../parts.js";
import { patch } from "../patch.js";

// Commits come in bursts, so one sample alone would jump about.
const SAMPLES_AVERAGED = 3;

function rate(series) {
  const latest = series?.read_per_second.slice(-SAMPLES_AVERAGED).filter((value) => value !== null) ?? [];
  return latest.length ? latest.reduce((a, b) => a + b) / latest.length : null;
}

export function overview({ parameters: { lane }, signal }) {
  const by = lane ? "by partition" : "by lane";
  const charts = [
    chart("LAG", `unread messages ${by}`, "lag", signal),
    chart("Throughput", `messages read a second ${by}`, "read_per_second", signal),
  ];
  const summary = el("div.stack");
  const figures = el("div.stack", { hidden: true }, summary, el("div.columns", charts.map((each) => each.node)));

  async function load() {
    const [backlog, history] = await Promise.all([get("/lag"), get("/lag/history", { lane })]);
    if (signal.aborted) return null;
    const shown = backlog.lanes.filter((each) => !lane || each.lane === lane);
    figures.hidden = !shown.length;
    if (!shown.length) return card(null, null, empty(`There is no lane ${named(lane)}`, laneLinks(backlog.lanes)));
    for (const each of charts) each.show(history);
    const rates = new Map(history.series.map((series) => [series.name, rate(series)]));
    patch(summary, el("div", stalled(shown, backlog), tiles(shown, rates, backlog, !lane)));
    return lane ? partitions(shown[0].partitions, rates) : lanes(shown, rates);
  }

  return [
    lane
      ? heading(named(lane), [link("Overview", "overview"), " / one lane, partition by partition"])
      : heading("Overview", "Work that has not begun, and how fast the fleet takes it on."),
    figures,
    live(signal, load),
  ];
}

const laneLinks = (lanes) => ["The lanes are ", commas(lanes.map(({ lane }) => link(lane, "overview", { lane }))), "."];

const readers = (lane) => new Set(lane.partitions.map((each) => each.owner).filter(Boolean)).size;

function stalled(shown, { lanes, workers, lag, held, due }) {
  if (lanes.every((lane) => !lane.partitions.length)) {
    return notice("busy", "There are no topics yet", "Start a worker, which creates them: headrace worker APP");
  }
  if (workers === 0) {
    const waiting = [lag && plural(lag, "unread message"), held && plural(held, "held run"), due && plural(due, "due run")].filter(Boolean);
    const effect = waiting.length ? `Waiting for one: ${waiting.join(", ")}.` : "No run starts or goes on without one.";
    return notice(waiting.length ? "bad" : "warn", "No worker is running", `${effect} Start one: headrace worker APP`);
  }
  const names = shown.filter((lane) => lane.lag + lane.held + lane.due > 0 && !readers(lane)).map((lane) => lane.lane);
  return names.length > 0 && notice("bad", "Work waits, and no worker reads its lane", names.join(", "));
}

const WAITS = {
  debounce: ["Debounced", "starts wait for quiet"],
  batch: ["Batching", "starts wait for their batch"],
  date: ["Dates", "rows wait for their date"],
  ungrouped: ["Ungrouped", "starts wait for their key"],
  "step-limit": ["At a limit", "steps wait for their turn"],
};

function tiles(lanes, rates, { oldest_held_seconds, parked, waiting }, whole) {
  const reasons = Object.entries(waiting).filter(([, number]) => number > 0);
  const [lag, held, due] = ["lag", "held", "due"].map((field) => sum(lanes, field));
  const oldest = Math.max(0, ...lanes.map((lane) => lane.oldest_seconds));
  const known = [...rates.values()].filter((value) => value !== null);
  const heldNote = held && oldest_held_seconds ? `the oldest for ${duration(oldest_held_seconds)}` : "throttled or paused";
  return el(
    "dl.tiles",
    tile("LAG", count(lag), lag ? `the oldest for ${duration(oldest)}` : "nothing is unread"),
    tile("Throughput", count(known.length ? known.reduce((a, b) => a + b) : null), "messages a second"),
    tile("Held", counted(held), heldNote, held ? "warn" : ""),
    tile("Due", counted(due), "ready, not yet sent"),
    whole && reasons.map(([reason, number]) => tile(WAITS[reason][0], counted(number), WAITS[reason][1])),
    whole && parked > 0 && tile("Parked", counted(parked), "waiting for fixed code", "bad"),
  );
}

function lanes(rows, rates) {
  const workers = (lane) => (readers(lane) ? plural(readers(lane), "worker") : badge(lane.lag ? "bad" : "plain", "None"));
  const columns = [
    ["Lane", (lane) => link(lane.lane, "overview", { lane: lane.lane })],
    ["LAG", (lane) => figure(lane.lag), "number"],
    ["Held", (lane) => figure(lane.held, "runs", { status: "NOT_STARTED" }, counted(lane.held)), "number"],
    ["Due", (lane) => figure(lane.due, null, null, counted(lane.due)), "number"],
    ["Read a second", (lane) => figure(rates.get(lane.lane)), "number"],
    ["Oldest unread", (lane) => figure(lane.oldest_seconds, null, null, duration(lane.oldest_seconds)), "number"],
    ["Partitions", (lane) => count(lane.partitions.length), "number"],
    ["Read by", workers],
  ];
  return card(null, null, table(columns, rows, (row) => row.lane));
}

function partitions(rows, rates) {
  const columns = [
    ["Partition", (row) => [`Partition ${row.partition} `, row.lost > 0 && badge("bad", `${count(row.lost)} lost`)]],
    ["LAG", (row) => figure(row.lag), "number"],
    ["Read a second", (row) => figure(rates.get(String(row.partition))), "number"],
    ["Oldest unread", (row) => figure(row.oldest_seconds, null, null, duration(row.oldest_seconds)), "number"],
    ["Committed", (row) => count(row.committed), "number"],
    ["End", (row) => count(row.end), "number"],
    ["Read by", (row) => row.owner ?? badge(row.lag ? "bad" : "plain", "None"), "wide"],
  ];
  return card(null, null, rows.length ? table(columns, rows, (row) => row.partition) : empty("No partitions", "This lane has no topic."));
}
