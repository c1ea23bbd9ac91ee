"""Finding the newest records of a topic that pass a test."""

import asyncio
import heapq
import re
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice

from headrace.client.connection import Connection
from headrace.model.errors import BadInput, Code
from headrace.model.records import Record

_PLACE = re.compile(r"[0-9]{1,7}-[0-9]{1,19}(\.[0-9]{1,7}-[0-9]{1,19})*")
_FIRST_WINDOW = 1000
_LARGEST_WINDOWS = 200_000
# A caller's request must be answered before it gives up, so a search that takes longer goes on in the next page.
_SECONDS = 10.0


def to_place(stops: Mapping[int, int]) -> str:
    """Write down an offset for each partition, in the form of the broker's cursors."""
    return ".".join(f"{index}-{stop}" for index, stop in stops.items())


def below(logs: Mapping[int, range], place: str, complaint: str) -> dict[int, range]:
    """The offsets that come before a place. A partition that it does not name has none."""
    if not _PLACE.fullmatch(place):
        raise BadInput(Code.INVALID_INPUT, complaint)
    stops = {int(index): int(stop) for index, stop in (pair.split("-") for pair in place.split("."))}
    return {index: range(log.start, min(log.stop, stops.get(index, 0))) for index, log in logs.items()}


async def search(
    connection: Connection, lane: str, passes: Callable[[Record], bool], limit: int, cursor: str | None
) -> tuple[list[Record], str | None]:
    """A page of the records that pass, newest first, and the next page's cursor."""
    kafka, clock = connection.kafka, asyncio.get_running_loop().time
    logs = await kafka.offsets(lane)
    if cursor is not None:
        logs = below(logs, cursor, "the cursor is not one that an earlier page gave")
    unread, window, deadline = dict(logs), _FIRST_WINDOW, clock() + _SECONDS
    # Only times and places are kept, so that memory follows the page. One more than a page shows if there is a next.
    stamps: dict[int, list[tuple[int, int, int]]] = {index: [] for index in logs}
    while windows := {index: rest[-window:] for index, rest in unread.items() if rest and len(stamps[index]) <= limit}:
        passed = {index: deque[tuple[int, int, int]](maxlen=limit + 1) for index in windows}
        async for record in kafka.records(lane, windows):
            if passes(record):
                passed[record.partition].append((record.timestamp_ms, record.partition, record.offset))
        for index, offsets in windows.items():
            stamps[index] += reversed(passed[index])
            unread[index] = range(logs[index].start, offsets.start)
        window = max(window, min(window * 8, _LARGEST_WINDOWS // len(windows)))
        if clock() > deadline:
            break
    newest = [(index, offset) for _, index, offset in islice(heapq.merge(*stamps.values(), reverse=True), limit)]
    shown = set(newest)
    stops = {
        index: next((offset + 1 for _, _, offset in each if (index, offset) not in shown), unread[index].stop)
        for index, each in stamps.items()
    }
    spans: dict[int, range] = {}
    for index, offset in newest:
        spans[index] = range(offset, spans[index].stop if index in spans else offset + 1)
    found = {
        place: each async for each in kafka.records(lane, spans) if (place := (each.partition, each.offset)) in shown
    }
    following = to_place({index: stop for index, stop in stops.items() if stop > logs[index].start})
    return [found[place] for place in newest if place in found], following or None
