"""`headrace workspaces`."""

import sys
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.operating import counted, fields, group, progress_bar, session
from headrace.model.errors import Refused
from headrace.model.text import visible

app = group()

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The workspace.")]
_NOTE_EVERY = 10_000


@app.command("list")
def list_closed(json: JsonOption = False, config: ConfigOption = None) -> None:
    """List the closed workspaces. `headrace limits show` lists those in use."""
    with session(config) as on:
        closed = on.call(on.workspaces.closed())
    print_table(map(fields, closed), json=json, empty="No workspace is closed.")


@app.command()
def erase(
    name: NameArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first. A script must give it.")] = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Stop a workspace's runs, remove all that it has for good, and keep it closed. It is safe to repeat."""
    with session(config) as on:
        before = on.call(on.workspaces.describe(name))
        runs = before.runs_left
        what = f"the workspace {name!r}, with {counted(runs, 'run')}{' or more' if runs >= 100_000 else ''}"
        if not yes:
            if not sys.stdin.isatty():
                raise Refused(f"This would erase {what}, for good. Nothing was done; give --yes to go on")
            if typer.prompt(visible(f"This erases {what}, for good. Type its name"), err=True).strip() != name.strip():
                raise Refused("That is not its name, so nothing was done")
        print_note(f"Erasing {what}")
        if not runs and not before.closed:
            print_note("It has no runs. If you expected some, check its name against `headrace limits show`")
        removed = 0
        with progress_bar("erase", runs if runs < 100_000 else None) as advance:

            def progress(count: int) -> None:
                nonlocal removed
                advance(count)
                removed += count
                if not sys.stderr.isatty() and removed % _NOTE_EVERY < count:
                    print_note(f"{counted(removed, 'run')} removed")

            erasure = on.call(on.workspaces.erase(name, progress=progress))
    if json:
        print_json(fields(erasure))
    else:
        print(visible(f"The workspace {name} is erased, and stays closed until `headrace workspaces reopen`"))


@app.command()
def reopen(name: NameArgument, json: JsonOption = False, config: ConfigOption = None) -> None:
    """Let an erased workspace be used again. It is empty, and has the fleet's limits."""
    with session(config) as on:
        erasure = on.call(on.workspaces.reopen(name))
    print_json(fields(erasure)) if json else print(visible(f"The workspace {name} is open"))
