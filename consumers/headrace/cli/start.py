"""`headrace start`: one run, or one for each line or row of a file."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Raw

from headrace.cli.common import ConfigOption, JsonOption, print_json
from headrace.cli.operating import Session, WorkspaceOption, seconds, session, tags_of
from headrace.cli.start_many import start_from
from headrace.client.connection import new_id
from headrace.model.errors import BadInput, Code, RunFailed
from headrace.model.features import Feature
from headrace.model.messages import DEFAULT_WORKSPACE, Start
from headrace.model.payloads import NULL, check_name
from headrace.model.runs import Status
from headrace.model.text import visible
from headrace.model.topics import START_LANES
from headrace.operations.bulk_start import BulkStart, parse_json
from headrace.operations.csv_rows import CsvOptions

app = typer.Typer()


class LaneChoice(StrEnum):
    main = "main"
    button = "button"
    batch = "batch"


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"


@app.command()
def start(
    workflow: Annotated[str, typer.Argument(metavar="WORKFLOW", help="The workflow's name.")],
    input: Annotated[str | None, typer.Option(metavar="JSON", help="The run's input.")] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="JSON Lines or CSV, one input a line; - for standard input."),
    ] = None,
    id_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="With --from, the field or column that holds each run's id.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option(case_sensitive=False, help="By default csv for a .csv or .tsv file, or else jsonl.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The file's encoding, if not UTF-8.")] = None,
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="What separates CSV cells: one character, or tab.")
    ] = None,
    header_line: Annotated[
        int | None, typer.Option(min=1, metavar="NUMBER", help="The line that names the CSV columns.")
    ] = None,
    pad_rows: Annotated[bool, typer.Option("--pad-rows", help="Fill short CSV rows with empty cells.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    id: Annotated[
        str | None, typer.Option(help="The run's id. With --from, a name under which the same lines start anew.")
    ] = None,
    lane: Annotated[
        LaneChoice | None, typer.Option(case_sensitive=False, help="By default main, or batch with --from.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A tag to find it by. It may be repeated.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the result, or with --from for counts.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="With --wait, give up after this.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Start one run, or many from a file. A run id that exists starts nothing, so it is safe to repeat."""
    layout = CsvOptions(_delimiter(delimiter), header_line, pad_rows)
    has_layout = layout != CsvOptions()
    for clash, message in (
        (bool(format or encoding) and source is None, "--format and --encoding need --from"),
        (
            has_layout and (source is None or format is Format.jsonl),
            "--delimiter, --header-line and --pad-rows need --from with CSV",
        ),
        (source is not None and input is not None, "give --input or --from, not both"),
        (id_field is not None and source is None, "--id-field needs --from"),
        (id_field is not None and id is not None, "give --id or --id-field, not both"),
        (timeout is not None and not wait, "--timeout needs --wait"),
    ):
        if clash:
            raise BadInput(Code.INVALID_INPUT, message)
    timeout_seconds = None if timeout is None else seconds(timeout, "--timeout")
    tags = tags_of(tag) or None
    if source is not None:
        is_csv = format is Format.csv if format else has_layout or source.lower().endswith((".csv", ".tsv"))
        to = START_LANES[lane or LaneChoice.batch]
        bulk = BulkStart(workflow, workspace, to, id_field, id or "", tags, layout if is_csv else None)
        path = None if source == "-" else Path(source)
        start_from(config, bulk, path, encoding=encoding or "utf-8", wait=wait, timeout=timeout_seconds, json=json)
        return
    run_id = new_id() if id is None else check_name(id, "--id")
    data = NULL if input is None else parse_json(input, "--input")
    message_out = Start(workspace=workspace, workflow=workflow, run_id=run_id, input=Raw(data), tags=tags)
    with session(config) as on:
        if tags:
            on.call(on.connection.require(Feature.TAGS))
        on.call(on.connection.send([on.connection.outgoing(START_LANES[lane or LaneChoice.main], run_id, message_out)]))
        if wait:
            _wait(on, run_id, workspace, timeout_seconds, json)
        elif json:
            print_json({"run_id": run_id, "workspace": workspace})
        else:
            print(visible(run_id))


def _delimiter(given: str | None) -> str | None:
    if given is not None and given.lower() in ("tab", r"\t"):
        return "\t"
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise BadInput(Code.INVALID_INPUT, "--delimiter must be one character, such as ';', or the word tab")
    return given


def _wait(on: Session, run_id: str, workspace: str, timeout: float | None, json: bool) -> None:
    run, ids = on.run(run_id, workspace), {"run_id": run_id, "workspace": workspace}
    try:
        result = on.call(run.result(timeout))
    except RunFailed as error:
        taker, status = _taker(on, run_id, workspace)
        if json:
            failure = {"code": error.code, "message": error.message}
            print_json({**ids, **taker, "status": status, "result": None, "error": failure})
        where = f"{taker['merged_into']}, which took the place of {run_id}" if taker else run_id
        raise RunFailed(error.code, f"{error.message} (run {where})") from None
    if json:
        print_json({**ids, **_taker(on, run_id, workspace)[0], "status": "COMPLETED", "result": result, "error": None})
    else:
        print_json(result)


def _taker(on: Session, run_id: str, workspace: str) -> tuple[dict[str, str], Status]:
    """The field `merged_into` if another run took this start's place, and the status of the one that ran."""
    taker: dict[str, str] = {}
    while (run := on.call(on.run(run_id, workspace).describe())).merged_into:
        taker["merged_into"] = run_id = run.merged_into
    return taker, run.status
