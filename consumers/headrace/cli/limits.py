"""`headrace limits`."""

from functools import partial
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_object, print_table
from headrace.cli.operating import (
    AnyWorkspaceOption,
    LimitOption,
    SearchOption,
    fields,
    first_items,
    group,
    note_padding,
    session,
)
from headrace.client.limits import Sort, WorkspaceLimits
from headrace.model.errors import BadInput, Code

app = group()

WorkspaceArgument = Annotated[
    str | None, typer.Argument(metavar="WORKSPACE", callback=note_padding, help="The workspace.")
]


@app.command()
def show(
    name: WorkspaceArgument = None,
    workspace: AnyWorkspaceOption = None,
    search: SearchOption = None,
    sort: Annotated[Sort, typer.Option(help="`held` puts those with the most held runs first.")] = "name",
    limit: LimitOption = 1000,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show a workspace's limits, what is left of them and its held runs. With no workspace, list all of them."""
    with session(config) as on:
        if name is None and workspace is None:
            read = partial(on.limits.list, search=search, sort=sort)
            every = on.call(first_items(lambda size, cursor: read(limit=size, cursor=cursor), limit))
            empty = "No workspace matches." if search else "No workspace has a run or limits of its own."
            print_table(map(fields if json else _summary, every), json=json, empty=empty)
        else:
            print_object(fields(on.call(on.limits.show(_named(name, workspace)))), json=json)


@app.command("set")
def set_limits(
    name: WorkspaceArgument = None,
    soft: Annotated[
        str | None, typer.Option(metavar="RATE", help="Past it runs are held: 100/min, or unlimited.")
    ] = None,
    hard: Annotated[str | None, typer.Option(metavar="RATE", help="Past it runs fail: 5000/h, or unlimited.")] = None,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Change a workspace's limits. Workers follow within a second."""
    with session(config) as on:
        print_object(fields(on.call(on.limits.set(_named(name, workspace), soft=soft, hard=hard))), json=json)


@app.command()
def reset(
    name: WorkspaceArgument = None,
    workspace: AnyWorkspaceOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Give a workspace the fleet's limits again."""
    with session(config) as on:
        print_object(fields(on.call(on.limits.reset(_named(name, workspace)))), json=json)


def _summary(limits: WorkspaceLimits) -> dict[str, object]:
    return {name: value for name, value in fields(limits).items() if not name.startswith("fleet_")}


def _named(argument: str | None, option: str | None) -> str:
    names = {name for name in (argument, option) if name is not None}
    if len(names) != 1:
        raise BadInput(Code.INVALID_INPUT, "name one workspace")
    return names.pop()
