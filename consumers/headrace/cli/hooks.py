"""`headrace hooks`."""

import sys
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.operating import RunArgument, WorkspaceOption, fields, group, session, when
from headrace.client.connection import new_id
from headrace.client.hooks import AsyncHooks
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.payloads import NULL
from headrace.operations.bulk_start import parse_json

app = group()


@app.command("list")
def list_hooks(
    run: RunArgument,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List the hooks that a run has open, with their tokens."""
    with session(config) as on:
        hooks = on.call(AsyncHooks(on.connection).list(run, workspace=workspace))
    if json:
        print_json(list(map(fields, hooks)))
    elif not hooks:
        print_note(f"The workspace {workspace} has no run {run} with an open hook.")
    else:
        print_table(
            {"name": each.name, "opened": when(each.opened), "awaited": each.awaited, "token": each.token}
            for each in hooks
        )


@app.command()
def send(
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="The hook's token or URL; - reads it from stdin.")],
    payload: Annotated[str | None, typer.Argument(metavar="[JSON]", help="The payload.")] = None,
    id: Annotated[str | None, typer.Option(help="It counts once for each id.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Send a callback to a hook. It is kept until the workflow waits for it."""
    body, id = NULL if payload is None else bytes(parse_json(payload, "the payload")), new_id() if id is None else id
    token = (sys.stdin.readline() if token == "-" else token).strip().rpartition("/")[2]
    with session(config) as on:
        on.call(AsyncHooks(on.connection).forward(token, body, {"content-type": "application/json"}, id=id))
    if json:
        print_json({"id": id})
    else:
        print_note("The callback is stored.")
