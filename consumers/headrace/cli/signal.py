"""`headrace signal`."""

from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note
from headrace.cli.operating import RunArgument, WorkspaceOption, json_value, session
from headrace.client.connection import new_id
from headrace.model.messages import DEFAULT_WORKSPACE

app = typer.Typer()


@app.command()
def signal(
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The signal's name.")],
    payload: Annotated[str | None, typer.Argument(metavar="[JSON]", help="Its payload.")] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    id: Annotated[str | None, typer.Option(help="It is delivered once for each id.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Send a signal. It is kept until the run asks for it, and may precede the run."""
    value, id = json_value(payload, "the payload"), new_id() if id is None else id
    with session(config) as on:
        on.call(on.run(run, workspace).signal(name, value, id=id))
    if json:
        print_json({"run_id": run, "workspace": workspace, "name": name, "id": id})
    else:
        print_note(f"Sent {name} to the run {run} of the workspace {workspace}.")
