"""`headrace worker`."""

import os
from enum import StrEnum
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, run, settings
from headrace.flows import no_app

app = typer.Typer()


class Role(StrEnum):
    all = "all"
    consumer = "consumer"
    router = "router"


@app.command()
def worker(
    spec: Annotated[
        str | None, typer.Argument(metavar="APP", envvar="HEADRACE_APP", help="module:attribute, or a file.")
    ] = None,
    role: Annotated[Role, typer.Option(help="Which lanes to serve.")] = Role.all,
    processes: Annotated[int, typer.Option(min=1, max=64, help="Worker processes, behind one metrics port.")] = 1,
    flows_only: Annotated[bool, typer.Option("--flows-only", help="Run tenants' flows, with no app.")] = False,
    config: ConfigOption = None,
) -> None:
    """Run an app's workflows until SIGTERM, then drain."""
    # The container image sets the variable.
    if flows_only and spec in (None, os.environ.get("HEADRACE_APP")):
        spec = no_app.SPEC
    elif flows_only or spec is None:
        raise typer.BadParameter("give either APP or --flows-only")
    loaded = settings(config)
    if processes > 1:
        from headrace.fleet.process.supervisor import Supervisor

        raise typer.Exit(run(Supervisor(spec, loaded, role.value, processes).run()))

    from headrace.fleet.process.main import run_worker

    run_worker(spec, loaded, role.value)
