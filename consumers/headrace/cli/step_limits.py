"""`headrace step-limits`."""

from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_table
from headrace.cli.operating import fields, group, session, when
from headrace.client.step_limits import StepLimit
from headrace.model.durations import UNLIMITED

app = group()

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The limit's name.")]


@app.command("list")
def list_limits(json: JsonOption = False, config: ConfigOption = None) -> None:
    """List the limits, with what is in use and what waits."""
    with session(config) as on:
        limits = on.call(on.step_limits.list())
    empty = "No step has a limit. A worker declares those of its app when it starts."
    print_table(map(fields if json else _summary, limits), json=json, empty=empty)


@app.command()
def show(name: NameArgument, json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show a limit and its busiest divisions."""
    with session(config) as on:
        _print(on.call(on.step_limits.show(name)), json)


@app.command("set")
def set_limit(
    name: NameArgument,
    rate: Annotated[str | None, typer.Option("--rate", metavar="RATE", help="Such as 10/s, or unlimited.")] = None,
    concurrency: Annotated[str | None, typer.Option(metavar="COUNT", help="Such as 5, or unlimited.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Put values in place of the code's, until it is reset. Workers follow within about a second."""
    count = (
        int(concurrency) if concurrency and concurrency.strip().isdecimal() and len(concurrency) < 20 else concurrency
    )
    with session(config) as on:
        _print(on.call(on.step_limits.set(name, rate=rate, concurrency=count)), json)


@app.command()
def reset(name: NameArgument, json: JsonOption = False, config: ConfigOption = None) -> None:
    """Give a limit the code's values again."""
    with session(config) as on:
        _print(on.call(on.step_limits.reset(name)), json)


def _print(limit: StepLimit, json: bool) -> None:
    if json:
        print_json(fields(limit))
        return
    print_table([_summary(limit)])
    if limit.divisions:
        print()
        print_table(fields(each) | {"paused_until": when(each.paused_until)} for each in limit.divisions)


def _summary(limit: StepLimit) -> dict[str, object]:
    def shown(value: object, declared: object) -> str:
        return f"{value or UNLIMITED}" + (f" (code: {declared or UNLIMITED})" if value != declared else "")

    return {
        "name": limit.name,
        "rate": shown(limit.rate, limit.declared_rate),
        "concurrency": shown(limit.concurrency, limit.declared_concurrency),
        "per": ("workspace and key" if limit.per == "workspace" else "key") if limit.keyed else limit.per,
        "in_use": limit.in_use,
        "started": limit.started,
        "waiting": limit.waiting,
        "paused": limit.paused,
        "steps": ", ".join(limit.steps),
    }
