"""`headrace lag`."""

import json as json_module
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from headrace.cli.common import ConfigOption, JsonOption, format_table, print_json, print_note, run, settings
from headrace.cli.operating import AnyWorkspaceOption, Session, age, seconds, session
from headrace.model.errors import Unavailable
from headrace.model.topics import MAIN
from headrace.operations.backlog import Backlog

app = typer.Typer()

_COLUMNS = ("topic", "partition", "lag", "held", "due", "oldest", "owner")
_LANE_COLUMNS = ("topic", "lag", "held", "due", "oldest", "partitions", "workers")
_SHORTEST_SECONDS = 0.2


@app.command()
def lag(
    partitions: Annotated[bool, typer.Option("--partitions", help="Show partitions too, as a pipe does.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it. With --json, one line each time.")] = False,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="How often --watch looks.")] = "2s",
    export: Annotated[bool, typer.Option("--export", help="Serve it to Prometheus, on metrics_port.")] = False,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show unread messages (LAG) by lane, beside held runs (HELD) and runs ready to be sent (DUE)."""
    if export:
        from headrace.doctor.exporter import serve_export

        run(serve_export(settings(config)))
        return
    pause = max(seconds(interval, "--interval"), _SHORTEST_SECONDS)
    by_lane = sys.stdout.isatty() and not partitions
    table = _lane_table if by_lane else partial(_partition_table, only_behind=watch)
    with session(config) as on:
        if watch:
            _watch(on, workspace, pause, json, table)
        backlog = on.call(on.backlog.show(workspace=workspace))
    if not any(lane.partitions for lane in backlog.lanes):
        print_note("No topic exists yet; a worker or `headrace topics apply` creates them.")
    print_json(_rows(backlog)) if json else print(table(backlog))


def _watch(on: Session, workspace: str | None, pause: float, json: bool, table: Callable[[Backlog], str]) -> None:
    while True:
        try:
            backlog = on.call(on.backlog.show(workspace=workspace))
        except Unavailable as error:
            print_note(str(error))
        else:
            if not json:
                Console().clear()
            print(json_module.dumps(_rows(backlog)) if json else table(backlog), flush=True)
        time.sleep(pause)


def _rows(backlog: Backlog) -> list[dict[str, object]]:
    """Make a row per partition. Stored runs have no partition: they count on their topic's first row, so sums hold."""
    rows: list[dict[str, object]] = []
    for lane in backlog.lanes:
        own: list[dict[str, object]] = [
            {"topic": each.topic, "partition": each.partition, "lag": each.lag, "held": 0, "due": 0}
            | {name: getattr(each, name) for name in ("oldest_seconds", "owner", "group", "committed", "end", "lost")}
            for each in lane.partitions
        ]
        if lane.held or lane.due:
            own = own or [{"topic": lane.topic, "partition": None, "lag": 0, "oldest_seconds": None, "owner": None}]
            own[0] |= {"held": lane.held, "due": lane.due}
        if lane.lane == MAIN and any(backlog.waiting.values()):
            own = own or [{"topic": lane.topic, "partition": None, "lag": 0, "held": 0, "due": 0}]
            own[0]["waiting"] = backlog.waiting
        rows += own
    return rows


def _lane_table(backlog: Backlog) -> str:
    rows = [
        {"topic": lane.topic, "lag": lane.lag, "held": lane.held, "due": lane.due, "oldest": age(lane.oldest_seconds)}
        | {"partitions": len(lane.partitions), "workers": len({each.owner for each in lane.partitions if each.owner})}
        for lane in backlog.lanes
        if lane.partitions or lane.held or lane.due
    ]
    return f"{format_table(rows, _LANE_COLUMNS)}\n\n{_totals(backlog)}"


def _partition_table(backlog: Backlog, *, only_behind: bool) -> str:
    rows: list[dict[str, object]] = []
    for lane in backlog.lanes:
        total = {"lag": lane.lag, "held": lane.held, "due": lane.due, "oldest": age(lane.oldest_seconds)}
        if lane.partitions or lane.held or lane.due:
            rows.append({"topic": lane.topic, "partition": "all", **total})
        rows += [
            {"topic": each.topic, "partition": str(each.partition), "lag": each.lag}
            | {"oldest": age(each.oldest_seconds), "owner": each.owner}
            for each in lane.partitions
            if each.lag or not only_behind
        ]
    return f"{format_table(rows, _COLUMNS)}\n\n{_totals(backlog)}"


def _totals(backlog: Backlog) -> str:
    totals = f"LAG {backlog.lag:,}, HELD {backlog.held:,}, DUE {backlog.due:,}, parked {backlog.parked:,}"
    if waiting := [f"{reason} {count:,}" for reason, count in backlog.waiting.items() if count]:
        totals += f"; waiting: {', '.join(waiting)}"
    if backlog.capped:
        totals += " (counts stop at two million)"
    if backlog.oldest_held_seconds is not None:
        totals += f"; the oldest held run arrived {age(backlog.oldest_held_seconds)} ago"
    return totals
