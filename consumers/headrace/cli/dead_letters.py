"""`headrace dead-letters`."""

from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_note, print_table
from headrace.cli.operating import (
    AnyWorkspaceOption,
    DryRunOption,
    LimitOption,
    YesOption,
    change_many,
    fields,
    first_items,
    group,
    print_result,
    session,
    when,
)
from headrace.model.errors import BadInput, Code
from headrace.operations.dead_letters import DeadLetter

app = group()

CodeOption = Annotated[str | None, typer.Option("--code", metavar="CODE", help="Only letters with this error code.")]
_VALUE_SHOWN = 60


@app.command("list")
def list_letters(
    code: CodeOption = None,
    workspace: AnyWorkspaceOption = None,
    limit: LimitOption = 50,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List dead letters, newest first."""
    with session(config) as on:
        read = on.dead_letters.list
        letters = on.call(
            first_items(lambda size, cursor: read(code=code, workspace=workspace, limit=size, cursor=cursor), limit)
        )
    print_table(map(fields if json else _summary, letters), json=json, empty="There are no such dead letters.")


@app.command()
def redrive(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A letter's id, in place of filters.")] = None,
    code: CodeOption = None,
    workspace: AnyWorkspaceOption = None,
    every: Annotated[bool, typer.Option("--all", help="Every letter, with no filter.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Also those that have been redriven.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Send dead letters back to where they came from. The letter of a stored run retries that run."""
    filtered = every or code is not None or workspace is not None
    if filtered == (id is not None):
        raise BadInput(Code.INVALID_INPUT, "give either a letter's id, or --code, --workspace or --all")
    if id is not None and dry_run:
        raise BadInput(Code.INVALID_INPUT, "--dry-run counts what filters match, and takes no id")
    with session(config) as on:
        letters = on.dead_letters
        if id is not None:
            result = on.call(letters.redrive(id, again=again))
            if result.skipped:
                print_note("It has been redriven already; --again sends it once more.")
            print_result(result, 1, json=json)
            return
        change_many(
            "redrive",
            "dead letter",
            on.call(letters.count(code=code, workspace=workspace, again=again)),
            lambda bound, progress: on.call(
                letters.redrive_all(code=code, workspace=workspace, again=again, bound=bound, progress=progress)
            ),
            dry_run=dry_run,
            yes=yes,
            json=json,
        )


def _summary(letter: DeadLetter) -> dict[str, object]:
    value = letter.value
    return {
        "id": letter.id,
        "at": when(letter.at),
        "code": letter.code,
        "origin": letter.origin_topic,
        "workspace": letter.workspace,
        "run_id": letter.run_id,
        "redriven": when(letter.redriven),
        "message": letter.message,
        "value": f"{value[:_VALUE_SHOWN]}..." if value and len(value) > _VALUE_SHOWN else value,
    }
