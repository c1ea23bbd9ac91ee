"""Starts on their way through admission, and the heads that are made of them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from headrace.engine.rules.capacity import Reservation
from headrace.engine.rules.groups import Controls
from headrace.fleet.runs.lane import Lane
from headrace.model import records
from headrace.model.durations import to_ms
from headrace.model.groups import Control
from headrace.model.large_values import full_size, reference_of
from headrace.model.letters import Unread
from headrace.model.messages import Start, order_time
from headrace.model.records import Record
from headrace.model.runs import STORED_FORMAT, Head, Stamps, Status
from headrace.model.tags import to_stored
from headrace.model.topics import ROUTER, resume_lane
from headrace.sdk.steps import chain_of

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Arrival(Struct, gc=False):
    """A start, with the room that its lane has reserved for it, if any."""

    record: Record
    start: Start
    run_id: str
    attempt: int
    reservation: Reservation | None = None
    over_share: bool = False
    # This worker has no key for its input, so the run is stored for one that has.
    is_encrypted: bool = False
    # If it takes the place of other starts: the control that they went through, and how many they are.
    passed: Control | None = None
    merged: int = 0

    def has_room_for_mail(self, size_bytes: int) -> bool:
        size_bytes += full_size(self.start.input, self.start.types)
        return self.reservation is not None and self.reservation.memory.reserve(size_bytes)


@dataclass(slots=True)
class StartBatch:
    """Starts that were read together, and what the stages of admission have made of them so far."""

    arrivals: Sequence[Arrival]
    # None where this worker executes no runs.
    lane: Lane | None
    now: int
    # The earliest start of each run.
    by_key: dict[str, Arrival] = field(default_factory=dict)
    # The heads to store. One is undecided while its status is UNKNOWN.
    heads: list[Head] = field(default_factory=list)
    # Of the starts that have a debounce or a batch, by key.
    controls: dict[str, Controls] = field(default_factory=dict)
    # The keys of the starts that filled a batch at once, and so have been stored already.
    merged: Collection[str] = ()
    # Why MongoDB refused a head, by key.
    refused: dict[str, str] = field(default_factory=dict)
    # Mail that came before its run, and that no owner has been given.
    unread: dict[str, Unread] = field(default_factory=dict)

    def undecided(self) -> list[Head]:
        unknown = Status.UNKNOWN
        return [head for head in self.heads if head.status is unknown]


def new_head(key: str, arrival: Arrival, stamps: Stamps, now: int) -> Head:
    """An undecided head, with all that the start says about its run."""
    start, record = arrival.start, arrival.record
    created = record.timestamp_ms if 0 < record.timestamp_ms < now else now
    home = resume_lane(record.lane)
    head = Head(
        key=key,
        v=STORED_FORMAT,
        workspace=start.workspace,
        run_id=arrival.run_id,
        workflow=start.workflow,
        input=bytes(start.input),
        order=stamps.next(max(created, min(order_time(record), now))),
        created=created,
        status=Status.UNKNOWN,
        epoch=0,
        attempt=arrival.attempt,
        mail=0,
        lane=ROUTER if record.lane == ROUTER else home,
        home=home,
        merged=arrival.merged,
    )
    if start.at is not None and (at := round(start.at.timestamp() * 1000)) > now:
        head.not_before = at
    if start.deadline is not None:
        head.deadline = (head.not_before or created) + to_ms(start.deadline)
    if start.types:
        head.types = start.types
        head.size = reference.size if (reference := reference_of(start.types)) else 0
    if start.tags:
        head.tags = to_stored(start.tags)
    if start.origin:
        head.origin, head.origin_step = start.origin, start.origin_step
        head.copy_id, head.copy_pages = start.copy_id, start.copy_pages
    if start.cause:
        head.cause = chain_of(start.cause)
    if record.headers and _TRACEPARENT.fullmatch(trace := record.headers.get(records.TRACEPARENT, b"")):
        head.trace = trace.decode()
    return head
