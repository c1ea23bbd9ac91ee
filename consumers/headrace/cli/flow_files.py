"""Reading a flow's file, and reporting its mistakes."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.common import print_json, print_note
from headrace.cli.operating import fields
from headrace.flows import limits
from headrace.model.errors import ConfigError
from headrace.model.flows import FlowMistake
from headrace.model.text import visible

FileArgument = Annotated[str, typer.Argument(metavar="FILE", help="YAML or JSON; - for stdin.")]


def read_file(file: str) -> bytes:
    """Enough of it to tell that it is too large."""
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as opened:
            return opened.read(limits.DOCUMENT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the flow {file}: {error.strerror}") from None


def report(file: str, mistakes: list[FlowMistake], json: bool) -> None:
    """Print mistakes as compilers do, and exit if there is any."""
    if not mistakes:
        return
    if json:
        print_json([{"file": file, **fields(each)} for each in mistakes])
    for each in () if json else mistakes:
        print(visible(": ".join(filter(None, (f"{file}:{each.line or 1}", each.place, each.message)))))
    print_note(f"{len(mistakes)} mistake{'s' * (len(mistakes) > 1)}; nothing was changed")
    raise typer.Exit(1)
