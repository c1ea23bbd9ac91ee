"""`headrace runs fork`."""

from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note
from headrace.cli.operating import RunArgument, WorkspaceOption, fields, session
from headrace.client import repair
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.text import visible

NewRunOption = Annotated[
    str | None,
    typer.Option("--run-id", metavar="ID", help="The new run's id. Without it, repeating gives the same run."),
]


def fork(
    run: RunArgument,
    from_step: Annotated[str, typer.Option(metavar="CALL", help="The first call to execute again, such as charge#1.")],
    run_id: NewRunOption = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Start a new run on today's code that reuses a run's results from before a step."""
    with session(config) as on:
        head = on.call(on.run(run, workspace)._head())
        rerun = on.call(repair.fork(on.connection, head, from_step, run_id))
    if not (head.status.finished or rerun.existed):
        print_note(f"Run {run} has not ended, and goes on beside its fork.")
    print_rerun(rerun, json=json)


def print_rerun(rerun: repair.Rerun, *, json: bool) -> None:
    if rerun.existed:
        print_note(f"That was done before, and the new run is {rerun.status}. Give a new --run-id to start another.")
    print_json(fields(rerun)) if json else print(visible(rerun.run_id))
