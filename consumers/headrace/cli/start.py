"""`headrace start`: one run, or one for each line of a file."""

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
from headrace.model.text import visible
from headrace.model.topics import START_LANES
from headrace.operations.bulk_start import BulkStart, parse_json

app = typer.Typer()


class LaneChoice(StrEnum):
    main = "main"
    button = "button"
    batch = "batch"


@app.command()
def start(
    workflow: Annotated[str, typer.Argument(metavar="WORKFLOW", help="The workflow's name.")],
    input: Annotated[str | None, typer.Option(metavar="JSON", help="The run's input.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="FILE", help="JSON Lines, one input a line; - for standard input.")
    ] = None,
    id_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="With --from, the field that holds each run's id.")
    ] = None,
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
    for clash, message in (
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
        bulk = BulkStart(workflow, workspace, START_LANES[lane or LaneChoice.batch], id_field, id or "", tags)
        start_from(config, bulk, None if source == "-" else Path(source), wait=wait, timeout=timeout_seconds, json=json)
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


def _wait(on: Session, run_id: str, workspace: str, timeout: float | None, json: bool) -> None:
    run, ids = on.run(run_id, workspace), {"run_id": run_id, "workspace": workspace}
    try:
        result = on.call(run.result(timeout))
    except RunFailed as error:
        if json:
            failure = {"code": error.code, "message": error.message}
            print_json({**ids, "status": on.call(run.describe()).status, "result": None, "error": failure})
        raise RunFailed(error.code, f"{error.message} (run {run_id})") from None
    print_json({**ids, "status": "COMPLETED", "result": result, "error": None} if json else result)
