"""`headrace workflows`."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.operating import (
    AnyWorkspaceOption,
    DryRunOption,
    LimitOption,
    SearchOption,
    Session,
    YesOption,
    age,
    change_many,
    fields,
    first_items,
    group,
    note_padding,
    seconds,
    session,
    when,
)
from headrace.client.workflows import PAGE, WORKSPACES_NAMED, Switches, WorkflowSummary
from headrace.model.text import visible

app = group()

WorkflowArgument = Annotated[
    str, typer.Argument(metavar="WORKFLOW", callback=note_padding, help="The workflow's name.")
]
KeepOwnOption = Annotated[
    bool, typer.Option("--keep-own", help="With no --workspace, leave workspaces' own switches as they are.")
]


class Slowness(StrEnum):
    on = "on"
    off = "off"
    default = "default"


@app.command("list")
def list_workflows(
    workspace: AnyWorkspaceOption = None,
    exact: Annotated[bool, typer.Option("--exact", help="Count the version of every open run, however many.")] = False,
    search: SearchOption = None,
    limit: LimitOption = PAGE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show each workflow's queues, and the runs added and finished in the last five minutes."""
    with session(config) as on:
        read = partial(on.workflows.list, workspace=workspace, search=search, every_version=exact)
        workflows = on.call(first_items(lambda size, cursor: read(limit=size, cursor=cursor), limit))
    empty = "No workflow matches." if search else "No worker has had a workflow yet."
    print_table(map(fields if json else _summary, workflows), json=json, empty=empty)
    if any(each.versions_partial for each in workflows):
        print_note("Where there are very many open runs, only the oldest are counted by version; --exact counts all.")


@app.command()
def pause(
    workflow: WorkflowArgument,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 30min. Without it, until `resume`.")
    ] = None,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Hold new runs. Those that have begun go on."""
    span = None if duration is None else seconds(duration, "--for")
    with session(config) as on:
        _print(on, on.call(on.workflows.pause(workflow, workspace=workspace, duration=span)), json)


@app.command()
def resume(
    workflow: WorkflowArgument,
    workspace: AnyWorkspaceOption = None,
    keep_own: KeepOwnOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """End a pause, and let the held runs go."""
    with session(config) as on:
        switches = on.call(on.workflows.resume(workflow, workspace=workspace, keep_own=keep_own))
        _print(on, switches, json)
    if switches.paused:
        print_note("It is still paused in every workspace; resume it without --workspace.")


@app.command()
def disable(
    workflow: WorkflowArgument,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Record new runs as cancelled, without running them."""
    with session(config) as on:
        _print(on, on.call(on.workflows.disable(workflow, workspace=workspace)), json)


@app.command()
def enable(
    workflow: WorkflowArgument,
    workspace: AnyWorkspaceOption = None,
    keep_own: KeepOwnOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run new runs again."""
    with session(config) as on:
        switches = on.call(on.workflows.enable(workflow, workspace=workspace, keep_own=keep_own))
        _print(on, switches, json)
    if switches.disabled:
        print_note("It is still disabled in every workspace; enable it without --workspace.")


@app.command()
def slow(
    workflow: WorkflowArgument,
    setting: Annotated[
        Slowness, typer.Argument(case_sensitive=False, help="`default` leaves it to the workflow's author.")
    ] = Slowness.on,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run a workflow on the Router, or stop doing so."""
    value = None if setting is Slowness.default else setting is Slowness.on
    with session(config) as on:
        _print(on, on.call(on.workflows.set_slow(workflow, value, workspace=workspace)), json)


@app.command()
def purge(
    workflow: WorkflowArgument,
    workspace: AnyWorkspaceOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Cancel a workflow's held runs. `runs cancel` also reaches those that have begun."""
    with session(config) as on:
        change_many(
            "purge",
            "held run",
            on.call(on.workflows.count_held(workflow, workspace=workspace)),
            lambda bound, progress: on.call(
                on.workflows.purge(workflow, workspace=workspace, bound=bound, progress=progress)
            ),
            dry_run=dry_run,
            yes=yes,
            json=json,
        )


@app.command()
def check(
    spec: Annotated[
        str, typer.Argument(metavar="APP", envvar="HEADRACE_APP", help="The new code: module:attribute, or a file.")
    ],
    workflow: Annotated[str | None, typer.Option(help="Only this workflow's runs.")] = None,
    workspace: AnyWorkspaceOption = None,
    sample: Annotated[
        int, typer.Option(min=1, help="Runs of each workflow and status: the oldest and the newest.")
    ] = 100,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Replay open runs against new code, with no step and no write. Exits with 1 if any would park or fail."""
    from headrace.fleet.runtime.loading import load_catalog
    from headrace.operations.replay_check import check_open_runs

    with session(config) as on:
        catalog = load_catalog(spec)
        checked = on.call(check_open_runs(on.connection, catalog, sample, workflow, workspace))
    if json:
        print_json({"replayed": checked.replayed, "misfits": list(map(fields, checked.misfits))})
    else:
        print_table(map(fields, checked.misfits))
        print(f"{checked.replayed:,} open runs replayed; {len(checked.misfits):,} would park or fail")
    if checked.misfits:
        print_note("Keep the old code as an earlier version=, or put the change behind ctx.patched.")
        raise typer.Exit(1)
    if not checked.replayed:
        print_note("There was nothing to replay. Check that the settings name the fleet's database.")


def _print(on: Session, switches: Switches, json: bool) -> None:
    where = "every workspace" if switches.workspace is None else f"the workspace {switches.workspace}"
    print_json(switches) if json else print(visible(f"{switches.workflow} in {where}: {_state(switches)}"))
    if switches.ended_in:
        names = ", ".join(switches.ended_in) + (
            ", and perhaps more" if len(switches.ended_in) == WORKSPACES_NAMED else ""
        )
        print_note(f"These workspaces had a switch of their own, which is now off too: {names}. See --keep-own.")
    if switches.version is None and not on.call(on.connection.store.flows.has(switches.workflow, switches.workspace)):
        print_note(f"No worker has had a workflow named {switches.workflow}; check the spelling.")


def _state(switches: Switches) -> str:
    paused = f"paused until {when(switches.paused_until)}" if switches.paused_until else "paused"
    parts = []
    for text, name in ((paused, "paused"), ("disabled", "disabled"), ("slow", "slow")):
        if getattr(switches, name):
            parts.append(text)
        elif workspaces := getattr(switches, f"{name}_in"):
            parts.append(f"{name} in {', '.join(workspaces)}")
    if switches.workspaces_partial:
        parts.append("more workspaces have switches of their own")
    return "; ".join(parts) or "active"


def _summary(each: WorkflowSummary) -> dict[str, object]:
    versions = " ".join(f"v{version}:{count}" for version, count in each.versions.items())
    return {
        "workflow": each.workflow,
        "state": _state(each),
        **{name: getattr(each, name) for name in ("held", "enqueued", "running", "waiting", "parked")},
        "oldest wait": age(each.oldest_wait_seconds),
        "added": each.added,
        "finished": each.finished,
        "open by version": versions + (" ..." if each.versions_partial else "") or None,
    }
