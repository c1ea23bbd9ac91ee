"""What the commands on runs, limits and locks share: a connection, their arguments, and changing many things."""

import dataclasses
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from headrace.cli.common import print_json, print_note, settings
from headrace.client.async_run import AsyncRun
from headrace.client.blocking import LoopThread
from headrace.client.connection import Connection
from headrace.client.filters import padding_warnings, parse_tags, tag_texts
from headrace.client.results import MAX_PAGE, BulkResult, Counted, Page, Progress, no_progress
from headrace.model import payloads
from headrace.model.durations import parse_duration
from headrace.model.errors import BadInput, Code, HeadraceError
from headrace.model.text import visible
from headrace.operations import Operations
from headrace.operations.bulk_start import parse_json

T = TypeVar("T")


def note_padding(parameter: typer.CallbackParam, name: str | None) -> str | None:
    """The callback of a parameter that takes a name."""
    for warning in padding_warnings([(f"The {parameter.name}", name)]):
        print_note(warning)
    return name


WorkspaceOption = Annotated[
    str, typer.Option("--workspace", "-w", metavar="NAME", callback=note_padding, help="The workspace.")
]
AnyWorkspaceOption = Annotated[
    str | None, typer.Option("--workspace", "-w", metavar="NAME", callback=note_padding, help="Only this workspace.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", callback=note_padding, help="The run's id.")]
SearchOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Only names that hold this, in any case.")]
LimitOption = Annotated[int, typer.Option(min=1, help="Show at most this many.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only count.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first. Only a terminal is ever asked.")]
TimeoutOption = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for the answer.")]


class Session(Operations):
    """The operations, for a main thread that stays free to read input and to take Ctrl-C."""

    def __init__(self, connection: Connection, loop: LoopThread) -> None:
        super().__init__(connection)
        self._loop = loop

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.call(coroutine)
        except TimeoutError as error:
            raise HeadraceError(str(error)) from None

    def run(self, run_id: str, workspace: str) -> AsyncRun[Any]:
        payloads.check_name(workspace, "the workspace")
        return AsyncRun(self.connection, workspace, payloads.check_name(run_id, "the run id"))


@contextmanager
def session(config: Path | None) -> Iterator[Session]:
    connection, loop = Connection.to(settings(config)), LoopThread()
    try:
        yield Session(connection, loop)
    finally:
        loop.call(connection.close())
        loop.close()


def group() -> typer.Typer:
    return typer.Typer(no_args_is_help=True)


def json_value(text: str | None, what: str) -> Any:
    return None if text is None else payloads.decode(parse_json(text, what))


def seconds(text: str, option: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(Code.INVALID_INPUT, f"{option}: {error}") from None


def tags_of(given: list[str] | None) -> dict[str, str]:
    tags = parse_tags(given or (), "--tag", "=")
    for warning in padding_warnings(tag_texts(tags)):
        print_note(warning)
    return tags


def fields(value: Any) -> dict[str, Any]:
    """One level of a dataclass. Unlike `asdict`, it does not copy users' values."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def when(time: datetime | None) -> str | None:
    return None if time is None else time.strftime("%Y-%m-%dT%H:%M:%SZ")


def age(span_seconds: float | None) -> str | None:
    if span_seconds is None:
        return None
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if span_seconds >= size:
            return f"{span_seconds / size:.1f}{unit}"
    return f"{span_seconds * 1000:.0f}ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


async def first_items(read: Callable[[int, str | None], Awaitable[Page[T]]], limit: int) -> list[T]:
    """Follows cursors until there are `limit` items."""
    items: list[T] = []
    size, cursor = min(limit, MAX_PAGE), None
    while True:
        page = await read(size, cursor)
        items += page.items
        if len(items) > limit or (len(items) == limit and page.cursor):
            print_note(f"Only the first {limit:,} are shown; --limit shows more.")
        if len(items) >= limit or page.cursor is None:
            return items[:limit]
        # A filter that thins out pages would otherwise take very many of them.
        size, cursor = min(size * 4, MAX_PAGE), page.cursor


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Progress]:
    """Show a progress bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.TextColumn(title), progress.BarColumn(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def change_many(
    verb: str,
    noun: str,
    found: Counted,
    change: Callable[[str, Progress], BulkResult],
    *,
    dry_run: bool,
    yes: bool,
    json: bool,
) -> None:
    """Say how many, ask if there is a person to ask, and then change those that were counted."""
    count = found.count
    matched = f"{counted(count, noun)} to {verb}"
    if dry_run:
        print_json({"matched": count}) if json else print(matched)
        return
    print_note(matched)
    if count and not yes and sys.stdin.isatty():
        typer.confirm("Go on?", abort=True, err=True)
    with progress_bar(verb, count) as progress:
        result = change(found.bound, progress) if count else BulkResult()
    print_result(result, count, json=json)


def print_result(result: BulkResult, matched: int, *, json: bool) -> None:
    """Print the outcome of a bulk change. It exits with 1 if there were refusals and nothing else."""
    if json:
        print_json({"matched": matched, **fields(result)})
    else:
        for refusal in result.refusals:
            print(visible(f"{refusal.id}: {refusal.reason}"))
        print(f"{result.done:,} done, {result.skipped:,} skipped, {result.refused:,} refused")
    if result.refused and not result.done:
        raise typer.Exit(1)
