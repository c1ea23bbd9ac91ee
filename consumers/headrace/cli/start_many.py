"""`headrace start --from`. What grows with the input is kept on disk, never in memory."""

import select
import sys
import tempfile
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
from headrace.model.errors import BadInput, Code, Refused, Unavailable
from headrace.model.features import Feature
from headrace.model.records import Outgoing
from headrace.model.runs import Status, scoped
from headrace.operations.bulk_start import BulkStart

_RECORDS_AT_ONCE = 5000
_BYTES_AT_ONCE = 4_000_000
_READ_AT_ONCE = 2000
_POLL_SECONDS = 0.25


def start_from(
    config: Path | None, bulk: BulkStart, path: Path | None, *, wait: bool, timeout: float | None, json: bool
) -> None:
    """Start a run for each line of a file, or with no path, of standard input."""
    with ExitStack() as stack:
        text, total = stack.enter_context(_open(path)), None
        if text.seekable():
            beginning = text.tell()
            total = sum(1 for _ in _checked(bulk, text, path))
            text.seek(beginning)
        on, ids, sent = stack.enter_context(session(config)), stack.enter_context(tempfile.TemporaryFile()), 0
        # A pipe may fall silent, and what it has given must not wait for more.
        paused = (lambda: False) if total is not None else (lambda: not select.select([text], [], [], 0)[0])
        with progress_bar("send", total) as progress:
            try:
                for chunk in _chunks(bulk.records(text), paused):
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


def _open(path: Path | None) -> TextIO:
    try:
        return open(path or sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=bool(path))
    except OSError as error:
        raise BadInput(Code.INVALID_INPUT, f"{path} cannot be read: {error.strerror}") from None


def _checked(bulk: BulkStart, text: TextIO, path: Path | None) -> Iterator[Outgoing]:
    try:
        yield from bulk.records(text)
    except BadInput as error:
        raise BadInput(error.code, f"{path or 'standard input'}, {error.message}. Nothing was sent") from None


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

    Only the oldest open runs are polled.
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
            heads = on.call(on.connection.store.heads.peek(keys, ("status", "hold", "reason")))
            found = [(key, Status(heads[key]["status"]) if key in heads else Status.UNKNOWN) for key in keys]
            statuses.update(status.value for _, status in found if status.finished or late)
            keys = [key for key, status in found if not (status.finished or late)]
            progress(len(found) - len(keys))
            for reason in sorted({head["reason"] for head in heads.values() if "hold" in head} - told):
                told.add(reason)
                print_note(f"A run is held: {REMEDIES.get(reason, reason)}")
            if len(heads) < len(found):
                on.call(on.connection.store.erasures.refuse_closed([workspace]))
            if len(keys) > len(found) // 2:
                time.sleep(_POLL_SECONDS)
    return dict(statuses.most_common())
