"""`headrace schedules`: see and control what starts by the clock."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from headrace.cli import common
from headrace.cli.common import ConfigOption, JsonOption
from headrace.cli.operating import note_padding
from headrace.client.connection import Connection
from headrace.client.description import as_datetime
from headrace.client.schedules import ScheduleInfo, ScheduleOperations, describe_schedule
from headrace.model import payloads
from headrace.model.durations import parse_duration
from headrace.model.errors import ConfigError
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.schedules import CatchUp, Overlap
from headrace.sdk.schedules import Cron, Every, Schedule

app = typer.Typer(no_args_is_help=True)

T = TypeVar("T")
Name = Annotated[
    str, typer.Argument(metavar="NAME", callback=note_padding, help="The schedule's name, as `list` shows it.")
]
Workspace = Annotated[str, typer.Option("--workspace", "-w", callback=note_padding, help="The schedule's workspace.")]
_COLUMNS = (
    "workspace",
    "name",
    "workflow",
    "when",
    "state",
    "next",
    "last run",
    "skipped",
    "overlap",
    "catch up",
    "by",
)


@app.command("list")
def list_(
    workspace: Annotated[
        str | None, typer.Option("--workspace", "-w", callback=note_padding, help="Only this workspace's.")
    ] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Show every schedule, its next tick and its last run."""

    async def rows(control: ScheduleOperations) -> list[dict[str, object]]:
        now = await control.now()
        return [_row(describe_schedule(state, now)) async for page in control.pages(workspace) for state in page]

    common.print_table(_with_control(config, rows), json=json, columns=_COLUMNS, empty="There are no schedules.")


@app.command()
def pause(name: Name, workspace: Workspace = DEFAULT_WORKSPACE, config: ConfigOption = None) -> None:
    """Start no runs until it is resumed. Open runs go on."""
    _with_control(config, lambda control: control.pause(workspace, name))
    common.print_note(f"Paused {name}.")


@app.command()
def resume(name: Name, workspace: Workspace = DEFAULT_WORKSPACE, config: ConfigOption = None) -> None:
    """Go on from the next tick. Ticks that fell in the pause are dropped."""
    state = _with_control(config, lambda control: control.resume(workspace, name))
    common.print_note(f"Resumed {name}; its next tick is at {as_datetime(state.next_tick)}.")


@app.command()
def trigger(
    name: Name, workspace: Workspace = DEFAULT_WORKSPACE, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Start one run now, even if the schedule is paused or has an open run."""
    run_id = _with_control(config, lambda control: control.trigger(workspace, name))
    common.print_object({"workspace": workspace, "run_id": run_id}, json=json)


@app.command("set")
def set_(
    name: Name,
    workflow: Annotated[str | None, typer.Option(help="The workflow to start; by default NAME.")] = None,
    cron: Annotated[str | None, typer.Option(metavar="TEXT", help="Such as '0 2 * * *'.")] = None,
    tz: Annotated[str | None, typer.Option(metavar="ZONE", help="For --cron; UTC by default.")] = None,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 30s, 5min or 2h.")] = None,
    input: Annotated[str, typer.Option(metavar="JSON", help="Each run's input.")] = "null",
    overlap: Annotated[Overlap, typer.Option(help="When the last run is still open.")] = "skip",
    catch_up: Annotated[CatchUp, typer.Option(help="When ticks were missed.")] = "latest",
    workspace: Workspace = DEFAULT_WORKSPACE,
    config: ConfigOption = None,
) -> None:
    """Make a schedule, or replace one that was made this way."""
    value = payloads.decode(input.encode(errors="surrogateescape"))
    schedule: Schedule
    if cron is not None and every is None:
        schedule = Cron(cron, "UTC" if tz is None else tz, input=value, overlap=overlap, catch_up=catch_up)
    elif every is not None and cron is None and tz is None:
        schedule = Every(_seconds(every), input=value, overlap=overlap, catch_up=catch_up)
    else:
        raise ConfigError("give either --cron, with any --tz, or --every")
    plan = schedule.plan(name if workflow is None else workflow)
    state = _with_control(config, lambda control: control.set(workspace, name, plan))
    outlook = "it stays paused" if state.paused else f"its next tick is at {as_datetime(state.next_tick)}"
    common.print_note(f"Set {name}; {outlook}.")


@app.command()
def delete(name: Name, workspace: Workspace = DEFAULT_WORKSPACE, config: ConfigOption = None) -> None:
    """Remove a schedule that was made with `set`. Open runs go on."""
    _with_control(config, lambda control: control.delete(workspace, name))
    common.print_note(f"Deleted {name}.")


def _seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"--every: {error}") from None


def _with_control(config: Path | None, work: Callable[[ScheduleOperations], Awaitable[T]]) -> T:
    async def connected() -> T:
        connection = Connection.to(common.settings(config))
        try:
            return await work(ScheduleOperations(connection))
        finally:
            await connection.close()

    return common.run(connected())


def _row(schedule: ScheduleInfo) -> dict[str, object]:
    when = f"{schedule.cron} {schedule.tz}" if schedule.every_seconds is None else f"every {schedule.every_seconds}s"
    return {name: when if name == "when" else getattr(schedule, name.replace(" ", "_")) for name in _COLUMNS}
