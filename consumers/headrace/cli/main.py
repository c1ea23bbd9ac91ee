"""The `headrace` command. A subcommand's module is imported only when it is asked for, so that help is instant."""

import importlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

# Each lives in `headrace.cli.<name with underscores>`, as a `typer.Typer` called `app`.
COMMANDS = {
    "demo": "Run 1,000 orders locally and kill a replica midway.",
    "dev": "Run a local stack and a worker that reloads on edits.",
    "stack": "Start or stop a local Kafka and MongoDB.",
    "worker": "Run an app's workflows.",
    "start": "Start one run, or many from a file.",
    "runs": "Find, show, cancel, repair and delete runs.",
    "signal": "Send a signal to a run.",
    "update": "Send an update to a run and print its answer.",
    "query": "Ask a run a question without changing it.",
    "hooks": "List a run's hooks, and send callbacks to them.",
    "forms": "List and answer the forms that flows have open.",
    "topics": "Plan and create the Kafka topics.",
    "lag": "Show the backlog per lane or partition.",
    "scale": "Add partitions and replicas.",
    "shard": "Spread the collections over a sharded MongoDB.",
    "doctor": "Name what is unreachable or mis-sized, and the remedy.",
    "dead-letters": "List and redrive what could not be handled.",
    "limits": "Show and change workspaces' rate limits.",
    "step-limits": "Show and change the limits on steps.",
    "locks": "Show who holds and who waits for locks.",
    "workflows": "List, pause and disable workflows.",
    "flows": "Check and publish the flows of a workspace.",
    "secrets": "Set the secrets that a workspace's flows may send.",
    "schedules": "Show and control cron schedules.",
    "workspaces": "Erase a workspace, and reopen it.",
    "retention": "Show and set how long finished runs are kept.",
    "encryption": "Show which master keys are in use.",
    "keys": "Manage API keys.",
    "watch": "Turn changes to MongoDB collections into row events.",
    "serve": "Serve the HTTP API and the console.",
}


class _LazyGroup(TyperGroup):
    """Lists placeholders, and swaps one for the real command when it is named."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.commands = {name: TyperCommand(name, help=text, short_help=text) for name, text in COMMANDS.items()}

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in COMMANDS:
            subcommand: typer.Typer = importlib.import_module(f"headrace.cli.{name.replace('-', '_')}").app
            subcommand.rich_markup_mode = None
            subcommand._add_completion = False
            command = self.commands[name] = typer.main.get_command(subcommand)
            command.name, command.help = name, command.help or COMMANDS[name]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _root(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of settings.")] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Durable workflows on Apache Kafka and MongoDB."""
    if config is not None:
        os.environ["HEADRACE_CONFIG"] = str(config)  # Child processes inherit it too.


def main() -> None:
    from headrace.model.errors import HeadraceError
    from headrace.model.text import one_line

    try:
        try:
            app(prog_name="headrace")
        finally:
            sys.stdout.flush()
    except HeadraceError as error:
        sys.exit(f"Error: {one_line(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes again at exit, and would report the closed pipe there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
