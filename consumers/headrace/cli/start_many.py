"""`headrace start --from`. What grows with the input is kept on disk, never in memory."""

import asyncio
import codecs
import io
import select
import shutil
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, TextIO

import msgspec
import typer

from headrace.cli.common import print_json, print_note, print_table
from headrace.cli.operating import Session, counted, progress_bar, session
from headrace.engine.rules.admission import REMEDIES
from headrace.model.errors import BadInput, Code, HeadraceError, Refused, Unavailable
from headrace.model.features import Feature
from headrace.model.records import Outgoing
from headrace.model.runs import Status, scoped
from headrace.operations.bulk_start import BulkStart
from headrace.operations.csv_rows import CsvRows, wrong_encoding
from headrace.operations.start_estimate import estimate
from headrace.store.database import Document

_RECORDS_AT_ONCE = 5000
_BYTES_AT_ONCE = 4_000_000
_READ_AT_ONCE = 2000
_POLL_SECONDS = 0.25
_ESTIMATE_SECONDS = 3
# How .xlsx and .ods files begin, and .xls files.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def start_from(
    config: Path | None,
    bulk: BulkStart,
    path: Path | None,
    *,
    encoding: str,
    wait: bool,
    timeout: float | None,
    json: bool,
) -> None:
    """Start a run for each line or row of a file, or with no path, of standard input."""
    with ExitStack() as stack:
        text, total = _open(stack, path, encoding, whole=bulk.csv is not None), None
        if text.seekable():
            total = _check(bulk, text, path)
        on, ids, sent = stack.enter_context(session(config)), stack.enter_context(tempfile.TemporaryFile()), 0
        if total != 0:
            _say_how_long(on, bulk, total)
        # A pipe may fall silent, and what it has given must not wait for more.
        paused = (lambda: False) if total is not None else (lambda: not select.select([text], [], [], 0)[0])
        with progress_bar("send", total) as progress:
            try:
                for chunk in _chunks(_records(bulk, text), paused):
                    if bulk.tags:
                        on.call(on.connection.require(Feature.TAGS))
                    on.call(on.connection.send(chunk))
                    if wait:
                        ids.write(msgspec.json.Encoder().encode_lines([(each.key or b"").decode() for each in chunk]))
                    sent += len(chunk)
                    progress(len(chunk))
            except (BadInput, Refused, Unavailable, KeyboardInterrupt):
                print_note(f"Stopped after {counted(sent, 'start')}. Repeating the command starts none of them twice.")
                raise
        if not wait:
            print_json({"sent": sent}) if json else print(f"Sent {counted(sent, 'start')}")
            return
        statuses = _follow(on, bulk.workspace, ids, sent, timeout)
    if json:
        print_json({"sent": sent, "statuses": statuses})
    else:
        print_table([{"status": name, "runs": count} for name, count in statuses.items()], empty="There were no lines.")
    if statuses.get(Status.COMPLETED, 0) < sent:
        raise typer.Exit(1)


def _open(stack: ExitStack, path: Path | None, encoding: str, *, whole: bool) -> TextIO:
    """With `whole`, a pipe is first read to its end, so that it can be checked like a file."""
    name = path or "standard input"
    try:
        source = stack.enter_context(open(path or sys.stdin.fileno(), "rb", closefd=bool(path)))  # noqa: SIM115
        if source.peek(4).startswith(_WORKBOOKS):
            raise BadInput(Code.INVALID_INPUT, f"{name} is a workbook or an archive; save the sheet as CSV UTF-8")
        data: IO[bytes] = source
        if whole and not source.seekable():
            data = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(source, data)
            data.seek(0)
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        return stack.enter_context(io.TextIOWrapper(data, encoding, "surrogateescape"))
    except OSError as error:
        raise BadInput(Code.INVALID_INPUT, f"{name} cannot be read: {error.strerror}") from None
    except LookupError:
        raise BadInput(Code.INVALID_INPUT, f"--encoding: {encoding} is not known; try cp1252 or utf-16") from None


def _records(bulk: BulkStart, text: TextIO) -> Iterator[Outgoing]:
    try:
        yield from bulk.records(text)
    except UnicodeError:
        raise BadInput(Code.INVALID_INPUT, wrong_encoding(text)) from None


def _check(bulk: BulkStart, text: TextIO, path: Path | None) -> int:
    """Count the starts, and go back to the beginning."""
    beginning = text.tell()
    try:
        total = sum(1 for _ in _records(bulk, text))
    except BadInput as error:
        raise BadInput(error.code, f"{path or 'standard input'}, {error.message}. Nothing was sent") from None
    text.seek(beginning)
    if bulk.csv and (rows := CsvRows(text, bulk.csv)).columns:
        columns = textwrap.shorten(", ".join(rows.columns), 300)
        print_note(f"{counted(total, 'row')} under the header on line {rows.header_line}: {columns}")
    text.seek(beginning)
    return total


def _say_how_long(on: Session, bulk: BulkStart, total: int | None) -> None:
    async def notes() -> list[str]:
        # Sending needs only Kafka, so it does not wait for MongoDB.
        try:
            return await asyncio.wait_for(estimate(on.connection, bulk, total), _ESTIMATE_SECONDS)
        except (TimeoutError, HeadraceError):
            return ["The limits could not be read from MongoDB, so there is no estimate of the time."]

    for note in on.call(notes()):
        print_note(note)


def _chunks(records: Iterator[Outgoing], paused: Callable[[], bool]) -> Iterator[list[Outgoing]]:
    """Group records for sending. The lines before a bad one are still given."""
    chunk, size = [], 0
    try:
        for record in records:
            chunk.append(record)
            size += len(record.value or b"")
            if len(chunk) == _RECORDS_AT_ONCE or size >= _BYTES_AT_ONCE or paused():
                yield chunk
                chunk, size = [], 0
    except BadInput:
        yield chunk
        raise
    yield chunk


def _follow(on: Session, workspace: str, ids: IO[bytes], total: int, timeout: float | None) -> dict[str, int]:
    """Wait until every run has ended or the time is up, and count them by status.

    Only the oldest open runs are polled. A merged start counts with the status of the run that took its place.
    """
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    statuses, told = Counter[str](), set[str]()
    keys: list[str] = []
    ids.seek(0)
    with progress_bar("wait", total) as progress:
        while keys := keys + [
            scoped(workspace, msgspec.json.decode(i)) for i in islice(ids, _READ_AT_ONCE - len(keys))
        ]:
            late = time.monotonic() >= deadline
            keys, heads = _takers(on, workspace, keys)
            found = [(key, Status(heads[key]["status"]) if key in heads else Status.UNKNOWN) for key in keys]
            statuses.update(status.value for _, status in found if status.finished or late)
            keys = [key for key, status in found if not (status.finished or late)]
            progress(len(found) - len(keys))
            for reason in sorted({head["reason"] for head in heads.values() if "hold" in head} - told):
                told.add(reason)
                print_note(f"A run is held: {REMEDIES.get(reason, reason)}")
            if any(status is Status.UNKNOWN for _, status in found):
                on.call(on.connection.store.erasures.refuse_closed([workspace]))
            if len(keys) > len(found) // 2:
                time.sleep(_POLL_SECONDS)
    return dict(statuses.most_common())


def _takers(on: Session, workspace: str, keys: list[str]) -> tuple[list[str], dict[str, Document]]:
    """The keys, with each merged start's replaced by that of the run which took its place; and their heads."""
    heads: dict[str, Document] = {}
    unread = set(keys)
    while unread:
        found = on.call(on.connection.store.heads.peek(unread, ("status", "hold", "reason", "merged_into")))
        into = {key: scoped(workspace, head["merged_into"]) for key, head in found.items() if "merged_into" in head}
        heads |= found
        keys, unread = [into.get(key, key) for key in keys], set(into.values())
    return keys, heads
