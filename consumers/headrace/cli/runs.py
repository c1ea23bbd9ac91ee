"""`headrace runs`."""

import sys
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.fork import NewRunOption, fork, print_rerun
from headrace.cli.operating import (
    AnyWorkspaceOption,
    DryRunOption,
    LimitOption,
    RunArgument,
    Session,
    WorkspaceOption,
    YesOption,
    change_many,
    counted,
    fields,
    first_items,
    group,
    note_padding,
    print_result,
    session,
    tags_of,
)
from headrace.cli.run_stream import stream
from headrace.cli.run_view import print_detail, summary
from headrace.client.description import RunDescription
from headrace.client.filters import RunFilter, parse_since
from headrace.client.repair import restart
from headrace.client.results import BulkResult
from headrace.client.retry import why_not_retryable
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.runs import Head, Status, scoped
from headrace.model.text import visible
from headrace.operations.bulk_start import parse_json

app = group()

OptionalRun = Annotated[
    str | None, typer.Argument(metavar="[RUN]", callback=note_padding, help="A run's id, in place of filters.")
]
WorkflowOption = Annotated[str | None, typer.Option(metavar="NAME", callback=note_padding, help="Only this workflow.")]
StatusOption = Annotated[
    list[Status] | None, typer.Option(case_sensitive=False, help="Only this status. It may be repeated.")
]
CodeOption = Annotated[
    str | None, typer.Option("--code", "--error-code", metavar="CODE", help="Only runs that ended with this error.")
]
SinceOption = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Only runs that arrived since: 15min, 2d, or 2030-01-31T09:00Z.")
]
TagOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only runs with this tag. It may be repeated.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every run, with no filter.")]


@app.command("list")
def list_runs(
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    code: CodeOption = None,
    since: SinceOption = None,
    tag: TagOption = None,
    id: Annotated[
        str | None, typer.Option(callback=note_padding, help="Only runs with this id, in any workspace.")
    ] = None,
    limit: LimitOption = 50,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List runs, newest first."""
    where = replace(_filter(workspace, workflow, status, code, since, tag), run_id=id)
    with session(config) as on:
        runs = on.call(first_items(lambda size, cursor: on.runs.list(where, limit=size, cursor=cursor), limit))
    print_table(map(fields if json else _summary, runs), json=json, empty="No run matches.")


@app.command("count")
def count_runs(
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    code: CodeOption = None,
    since: SinceOption = None,
    tag: TagOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Count the runs that the filters match."""
    where = _filter(workspace, workflow, status, code, since, tag)
    with session(config) as on:
        count = on.call(on.runs.count(where))
    print_json({"count": count}) if json else print(count)


@app.command()
def show(
    run: RunArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show a run: what it waits for, its input and result, its steps, children and unread mail."""
    with session(config) as on:
        detail = on.call(on.runs.show(run, workspace=workspace, load=json))
    if json:
        print_json(fields(detail.run) | {name: value for name, value in fields(detail).items() if name != "run"})
    else:
        print_detail(detail)
    if detail.run.status is Status.UNKNOWN:
        raise _no_such_run(run, workspace)


@app.command()
def cancel(
    run: OptionalRun = None,
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    since: SinceOption = None,
    tag: TagOption = None,
    every: AllOption = False,
    force: Annotated[bool, typer.Option("--force", help="Skip the runs' clean-up.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Cancel a run, or every unfinished run that the filters match."""
    where = _target(run, every, _filter(workspace, workflow, status, None, since, tag))
    with session(config) as on:
        if run is None:
            count = on.call(on.runs.count_to("cancel", where))
            change_many(
                "cancel",
                "run",
                count,
                lambda bound, progress: on.call(on.runs.cancel_all(where, force=force, bound=bound, progress=progress)),
                dry_run=dry_run,
                yes=yes,
                json=json,
            )
            return
        handle = on.run(run, workspace or DEFAULT_WORKSPACE)
        if (now := (described := on.call(handle.describe())).status).finished:
            why = f"run {into} took its place; cancel that" if (into := described.merged_into) else f"it is {now}"
            raise Refused(f"Run {run} cannot be cancelled: {why}")
        if now is Status.UNKNOWN:
            print_note(f"{_no_such_run(run, handle.workspace)} The cancel waits a day for it.")
        if not dry_run:
            on.call(handle.cancel(force=force))
    _print_one("cancel", dry_run, json)


@app.command()
def retry(
    run: OptionalRun = None,
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    code: CodeOption = None,
    since: SinceOption = None,
    tag: TagOption = None,
    every: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Go on from the step that failed, in a run or in every failed run that the filters match."""
    where = _target(run, every, _filter(workspace, workflow, status, code, since, tag))
    with session(config) as on:
        if run is None:
            count = on.call(on.runs.count_to("retry", where))
            change_many(
                "retry",
                "run",
                count,
                lambda bound, progress: on.call(on.runs.retry_all(where, bound=bound, progress=progress)),
                dry_run=dry_run,
                yes=yes,
                json=json,
            )
            return
        handle = on.run(run, workspace or DEFAULT_WORKSPACE)
        if not dry_run:
            on.call(handle.retry())
        elif reason := on.call(why_not_retryable(on.connection.store, _head(on, run, handle.workspace))):
            raise Refused(f"Run {run} cannot be retried: {reason}")
    _print_one("retry", dry_run, json)


@app.command()
def delete(
    run: RunArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Remove a finished run and the children that it awaited, for good. Its forks live on."""
    if not yes and sys.stdin.isatty():
        typer.confirm(visible(f"Delete run {run} of {workspace} and its awaited children?"), abort=True, err=True)
    with session(config) as on:
        deleted = on.call(on.run(run, workspace).delete())
    print_json({"deleted": deleted}) if json else print(f"{counted(deleted, 'run')} deleted")


@app.command("restart")
def restart_runs(
    run: OptionalRun = None,
    input: Annotated[str | None, typer.Option(metavar="JSON", help="For one run: another input.")] = None,
    run_id: NewRunOption = None,
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    code: CodeOption = None,
    since: SinceOption = None,
    tag: TagOption = None,
    every: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Start a run anew under another id, reusing nothing; or every run that has ended and that the filters match."""
    where = _target(run, every, _filter(workspace, workflow, status, code, since, tag))
    if run is None and (input is not None or run_id is not None):
        raise BadInput(Code.INVALID_INPUT, "--input and --run-id are for one run; give its id")
    data = None if input is None else parse_json(input, "--input")
    with session(config) as on:
        if run is None:
            change_many(
                "restart",
                "run",
                on.call(on.runs.count_to("restart", where)),
                lambda bound, progress: on.call(on.runs.restart_all(where, bound=bound, progress=progress)),
                dry_run=dry_run,
                yes=yes,
                json=json,
            )
            return
        head = _head(on, run, on.run(run, workspace or DEFAULT_WORKSPACE).workspace)
        if dry_run:
            _print_one("restart", dry_run, json)
        else:
            print_rerun(on.call(restart(on.connection, head, data, run_id)), json=json)


app.command()(fork)
app.command()(stream)


def _summary(run: RunDescription) -> dict[str, object]:
    tags = " ".join(f"{name}={value}" for name, value in run.tags.items())
    return summary(run) | ({"tags": tags} if tags else {})


def _head(on: Session, run: str, workspace: str) -> Head:
    if (head := on.call(on.connection.store.heads.get(scoped(workspace, run)))) is None:
        raise _no_such_run(run, workspace)
    return head


def _print_one(verb: str, dry_run: bool, json: bool) -> None:
    if dry_run:
        print_json({"matched": 1}) if json else print(f"1 run to {verb}")
    else:
        print_result(BulkResult(done=1), 1, json=json)


def _no_such_run(run: str, workspace: str) -> Refused:
    return Refused(
        f"The workspace {workspace} has no run {run}: check --workspace; or it is still in Kafka, or deleted."
    )


def _target(run: str | None, every: bool, where: RunFilter) -> RunFilter:
    if run is not None and (every or where != RunFilter(where.workspace)):
        raise BadInput(Code.INVALID_INPUT, "give a run's id or filters, not both")
    if run is None and not every and where == RunFilter():
        raise BadInput(Code.INVALID_INPUT, "give a run's id, a filter such as --workflow, or --all")
    where.selection()
    return where


def _filter(
    workspace: str | None,
    workflow: str | None,
    statuses: list[Status] | None,
    code: str | None,
    since: str | None,
    tags: list[str] | None = None,
) -> RunFilter:
    time = None if since is None else parse_since(since, datetime.now(UTC), "--since")
    return RunFilter(workspace, workflow, statuses or (), code, time, tags_of(tags))
