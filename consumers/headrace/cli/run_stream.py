"""`headrace runs stream`."""

import base64
import json as json_module
import sys
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from headrace.cli.common import ConfigOption, print_json, print_note
from headrace.cli.operating import RunArgument, Session, WorkspaceOption, note_padding, seconds, session
from headrace.client.streams import StreamReader, next_within
from headrace.model.errors import Refused
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.runs import scoped
from headrace.model.streams import Chunk
from headrace.model.text import visible, visible_lines


def stream(
    run: RunArgument,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", callback=note_padding, help="The stream. With none, list the run's streams."),
    ] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Begin after the chunk with this id.")] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Fail if no chunk comes for so long, such as 30s.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each chunk and reset.")] = False,
    config: ConfigOption = None,
) -> None:
    """Print a run's stream as it is written, until it is closed or the run ends."""
    patience = None if timeout is None else seconds(timeout, "--timeout")
    with session(config) as on:
        handle = on.run(run, workspace)
        reader = None if name is None else on.connection.streams.reader(scoped(workspace, run), name, after)
        is_stored = bool(on.call(on.connection.store.heads.peek([scoped(workspace, run)], ("status",))))
        if reader is None:
            if not is_stored:
                raise Refused(f"The workspace {workspace} has no run {run}: check --workspace.")
            _print_names(on.call(handle.streams()), json)
            return
        if not is_stored:
            print_note(f"The workspace {workspace} has no run {run} yet. Waiting for it; Ctrl-C stops.")
        pages = _pages(on, reader, patience)
        _print_lines(pages) if json else _print_values(pages)
        if not reader.has_given and reader.name not in (names := on.call(handle.streams())):
            raise Refused(f"Run {run} has no stream {name}. Its streams: {', '.join(names[-20:]) or 'none'}")


def _pages(on: Session, reader: StreamReader, patience: float | None) -> Iterator[list[Chunk]]:
    while chunks := on.call(next_within(reader, patience)):
        yield chunks
        sys.stdout.flush()


def _print_names(names: list[str], json: bool) -> None:
    if json:
        print_json(names)
    elif names:
        print("\n".join(map(visible, names)))
    else:
        print_note("The run has written no stream.")


def _print_lines(pages: Iterator[list[Chunk]]) -> None:
    for chunk in (chunk for page in pages for chunk in page):
        line: dict[str, object] = {"id": chunk.id, "call": chunk.call}
        if chunk.reset:
            line |= {"reset": True, "since": chunk.since}
        elif isinstance(chunk.value, bytes):
            line["base64"] = base64.b64encode(chunk.value).decode()
        else:
            line["value"] = msgspec.json.decode(chunk.value)
        print(json_module.dumps(line))


def _print_values(pages: Iterator[list[Chunk]]) -> None:
    """Text and bytes run on, and any other value is a line. Only a terminal gets controls as escapes."""
    is_terminal, ends_line, was_reset = sys.stdout.isatty(), True, False
    for chunk in (chunk for page in pages for chunk in page):
        if chunk.reset:
            sys.stdout.buffer.write(b"\n" if is_terminal and not ends_line else b"")
            sys.stdout.flush()
            print_note(f"{chunk.call} is executing again, which voids its chunks from {chunk.since} on.")
            ends_line, was_reset = ends_line or is_terminal, True
        elif data := _as_bytes(chunk.value, ends_line):
            data = visible_lines(data.decode(errors="backslashreplace")).encode() if is_terminal else data
            sys.stdout.buffer.write(data)
            ends_line = data.endswith(b"\n")
    if is_terminal and not ends_line:
        print()
    if was_reset and not is_terminal:
        # A file or a pipe cannot take chunks back, and whoever reads it must not take it for the stream.
        raise Refused("The output holds voided chunks. Run the command again to get the stream without them.")


def _as_bytes(value: bytes | msgspec.Raw, at_line_start: bool) -> bytes:
    if isinstance(value, bytes):
        return value
    data = bytes(value)
    if data.startswith(b'"'):
        return msgspec.json.decode(data, type=str).encode()
    return (b"" if at_line_start else b"\n") + data + b"\n"
