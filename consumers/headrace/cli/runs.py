"""`headrace runs`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.operating import (
    AnyWorkspaceOption,
    DryRunOption,
    LimitOption,
    RunArgument,
    Session,
    WorkspaceOption,
    YesOption,
    change_many,
    fields,
    first_items,
    group,
    print_result,
    session,
)
from headrace.cli.run_view import print_detail, summary
from headrace.client.results import BulkResult
from headrace.client.retry import why_not_retryable
from headrace.client.runs import RunFilter
from headrace.model.durations import parse_duration
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.runs import Head, Status, scoped

app = group()

OptionalRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id, in place of filters.")]
WorkflowOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this workflow.")]
StatusOption = Annotated[
    list[Status] | None, typer.Option(case_sensitive=False, help="Only this status. It may be repeated.")
]
CodeOption = Annotated[
    str | None, typer.Option("--code", "--error-code", metavar="CODE", help="Only runs that ended with this error.")
]
SinceOption = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Only runs that arrived since: 15min, 2d, or 2030-01-31T09:00Z.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every run, with no filter.")]


@app.command("list")
def list_runs(
    workspace: AnyWorkspaceOption = None,
    workflow: WorkflowOption = None,
    status: StatusOption = None,
    code: CodeOption = None,
    since: SinceOption = None,
    limit: LimitOption = 50,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List runs, newest first."""
    where = _filter(workspace, workflow, status, code, since)
    with session(config) as on:
        runs = on.call(first_items(lambda size, cursor: on.runs.list(where, limit=size, cursor=cursor), limit))
    print_table(map(fields if json else summary, runs), json=json, empty="No run matches.")


@app.command()
def show(
    run: RunArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show a run: what it waits for, its input and result, its steps, children and unread mail."""
    with session(config) as on:
        detail = on.call(on.runs.show(run, workspace=workspace))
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
    every: AllOption = False,
    force: Annotated[bool, typer.Option("--force", help="Skip the runs' clean-up.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Cancel a run, or every unfinished run that the filters match."""
    where = _target(run, every, _filter(workspace, workflow, status, None, since))
    with session(config) as on:
        if run is None:
            count = on.call(on.runs.count_cancellable(where))
            change_many(
                "cancel",
                "run",
                count,
                lambda progress: on.call(on.runs.cancel_all(where, force=force, progress=progress)),
                dry_run=dry_run,
                yes=yes,
                json=json,
            )
            return
        handle = on.run(run, workspace or DEFAULT_WORKSPACE)
        if (now := on.call(handle.describe()).status).finished:
            raise Refused(f"Run {run} cannot be cancelled: it is {now}")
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
    every: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Go on from the step that failed, in a run or in every failed run that the filters match."""
    where = _target(run, every, _filter(workspace, workflow, status, code, since))
    with session(config) as on:
        if run is None:
            count = on.call(on.runs.count_retryable(where))
            change_many(
                "retry",
                "run",
                count,
                lambda progress: on.call(on.runs.retry_all(where, progress=progress)),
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
    return Refused(f"The workspace {workspace} has no run {run}: check --workspace, or it is still in Kafka.")


def _target(run: str | None, every: bool, where: RunFilter) -> RunFilter:
    if run is not None and (every or where != RunFilter(where.workspace)):
        raise BadInput(Code.INVALID_INPUT, "give a run's id or filters, not both")
    if run is None and not every and where == RunFilter():
        raise BadInput(Code.INVALID_INPUT, "give a run's id, a filter such as --workflow, or --all")
    where.selection()
    return where


def _filter(
    workspace: str | None, workflow: str | None, statuses: list[Status] | None, code: str | None, since: str | None
) -> RunFilter:
    return RunFilter(
        workspace, workflow, statuses or (), code and code.upper(), None if since is None else _time(since)
    )


def _time(text: str) -> datetime:
    try:
        if "-" not in text:
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        time = datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(
            Code.INVALID_INPUT, f"--since: {text!r} is neither a duration like 15min nor a time like 2030-01-31T09:00Z"
        ) from None
    # Times are shown in UTC, so one with no zone is read that way.
    return time if time.tzinfo else time.replace(tzinfo=UTC)
