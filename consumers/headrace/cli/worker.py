"""`headrace worker`."""

import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, settings

app = typer.Typer()


class Role(StrEnum):
    all = "all"
    consumer = "consumer"
    router = "router"


@app.command()
def worker(
    spec: Annotated[str, typer.Argument(metavar="APP", envvar="HEADRACE_APP", help="module:attribute, or a file.")],
    role: Annotated[Role, typer.Option(help="Which lanes to serve.")] = Role.all,
    config: ConfigOption = None,
) -> None:
    """Run an app's workflows until SIGTERM, then drain."""
    import uvloop

    from headrace.fleet.process import serve

    uvloop.Loop().run_until_complete(serve(spec, settings(config), role.value))
    # A step that was handed back may still be running, and must not keep the process alive.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
