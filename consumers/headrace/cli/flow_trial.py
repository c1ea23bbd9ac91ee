"""`headrace flows try`."""

import asyncio
from typing import Annotated, Any

import msgspec
import typer

from headrace.cli.common import JsonOption, print_note, print_table
from headrace.cli.flow_files import FileArgument, read_file, report
from headrace.cli.operating import WorkspaceOption
from headrace.flows.paths import ShownValue, StepVisit
from headrace.flows.trial import Samples, Trial
from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.model.flows import InvalidFlow
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.text import visible
from headrace.operations.bulk_start import parse_json
from headrace.operations.flow_paths import trial
from headrace.operations.flow_processes import FlowProcesses

_CHARACTERS_SHOWN = 100


def try_flow(
    file: FileArgument,
    input: Annotated[str, typer.Option(metavar="JSON", help="The sample input.")] = "null",
    step: Annotated[
        list[str] | None, typer.Option(metavar="ID=JSON", help="What a step gives. It may be repeated.")
    ] = None,
    fail: Annotated[list[str] | None, typer.Option(metavar="ID", help="A step that fails. It may be repeated.")] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    json: JsonOption = False,
) -> None:
    """Run a flow on samples, with no outside effects and no services. Exit with 1 if it fails."""
    errors = dict.fromkeys(fail or (), "it was told to fail")
    samples = Samples(payloads.decode(parse_json(input, "--input")), dict(map(_sample, step or ())), errors)
    try:
        data = asyncio.run(_tried(read_file(file), samples, workspace))
    except InvalidFlow as invalid:
        return report(file, invalid.mistakes, json)
    tried = msgspec.json.decode(data, type=Trial)
    print(msgspec.json.format(data).decode()) if json else _print(tried)
    raise typer.Exit(tried.error is not None)


def _sample(given: str) -> tuple[str, Any]:
    label, has_value, value = given.partition("=")
    if not has_value:
        raise BadInput(Code.INVALID_INPUT, """--step takes ID=JSON, such as review='{"approved": true}'""")
    return label.strip(), payloads.decode(parse_json(value, f"--step {label}"))


async def _tried(source: bytes, samples: Samples, workspace: str) -> bytes:
    processes = FlowProcesses()
    try:
        return await trial(processes, source, samples, workspace)
    finally:
        await processes.close()


def _print(tried: Trial) -> None:
    rows = [
        {"step": step.id or step.place, "kind": step.kind, "times": sum(step.counts.values())} | _last(step.visits[-1])
        for step in tried.steps
    ]
    print_table(rows, empty="No step was reached")
    if tried.assumed:
        print_note(f"Values were made up for {', '.join(tried.assumed)}; give your own with --step ID=JSON")
    outcome = f"{tried.error.code}: {tried.error.message}" if tried.error else _text(tried.result)
    print(visible(f"{tried.status}: {outcome}"))


def _last(visit: StepVisit) -> dict[str, object]:
    given, gave = _text(visit.arguments), visit.error.code if visit.error else _text(visit.result)
    return {"status": visit.status, "given": _cut(given), "gave": _cut(gave)}


def _text(shown: ShownValue | None) -> str:
    return "" if shown is None else f"{shown.preview}…" if shown.preview else bytes(shown.value).decode()


def _cut(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
