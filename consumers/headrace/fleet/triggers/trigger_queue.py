"""What a lane has read and has yet to turn into starts, because trigger functions must answer first."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, islice
from operator import attrgetter
from typing import Generic, TypeVar

from msgspec import Struct

from headrace.engine.rules.functions import ExpressionCall, FunctionCall
from headrace.fleet.isolation.sandbox import Kind, Request, Sandbox
from headrace.fleet.runtime.holding import HoldingSource
from headrace.model.records import Record

Item = TypeVar("Item")

MAX_ENTRIES = 20_000
MAX_BYTES = 16_000_000
# What is turned into starts at a time.
_BATCH_BYTES = 4_000_000


class QueuedItem(Struct, Generic[Item], gc=False):
    item: Item
    record: Record
    request: Request
    number: int
    since: float


class TriggerQueue(Generic[Item]):
    """Items that wait for the sandbox. Each owner's keep their order, and wait for no other owner's.

    An item keeps its record's offset from being committed until it is passed to `remove` and then to `unhold`. A `turn`
    is given when owners are only guesses: they then share that one queue in the sandbox, and overtake only an owner
    that is slow.
    """

    def __init__(
        self, monotonic: Callable[[], float], sandbox: Sandbox, source: HoldingSource, turn: str | None = None
    ) -> None:
        self.source = source
        self._monotonic = monotonic
        self._sandbox = sandbox
        self._turn = turn
        self._owners: dict[str, deque[QueuedItem[Item]]] = {}
        self._numbers = count()
        self._partitions = source.partitions
        self._count = self._size_bytes = 0

    @property
    def full(self) -> bool:
        return self._count >= MAX_ENTRIES or self._size_bytes >= MAX_BYTES

    def add(self, owner: str, item: Item, record: Record, call: FunctionCall | None, size_bytes: int) -> None:
        """Queue an item, and submit its call to the sandbox. With no call, it only keeps its place in the order."""
        request = Request(call, size_bytes, owner, self._turn or owner, self.source.changed)
        if (entries := self._owners.get(owner)) is None:
            entries = self._owners[owner] = deque()
        entries.append(QueuedItem(item, record, request, next(self._numbers), self._monotonic()))
        self._count += 1
        self._size_bytes += size_bytes
        self.source.hold(record)
        if call is not None:
            self._sandbox.submit(_kind_of(call), request)

    def ready(self, most: int) -> list[QueuedItem[Item]]:
        """List the first items that have their answers and wait behind nothing, in the order that they were added."""
        self._drop_revoked()
        ready, before = [], float("inf")
        for entries in self._owners.values():
            for entry in islice(entries, most):
                if entry.request.call is not None:
                    if self._turn is not None and entry.number < before and not self._is_slow(entry):
                        before = entry.number
                    break
                ready.append(entry)
        ready.sort(key=attrgetter("number"))
        return _limit_bytes([entry for entry in ready[:most] if entry.number < before])

    def overdue(self, slow_seconds: float, other_seconds: float) -> list[str]:
        """The owners whose first entry has waited that long for its answer."""
        now = self._monotonic()
        return [
            owner
            for owner, entries in self._owners.items()
            if (first := entries[0]).request.call is not None
            and now - first.since > (slow_seconds if self._is_slow(first) else other_seconds)
        ]

    def first(self, owner: str, most: int) -> list[QueuedItem[Item]]:
        return _limit_bytes(list(islice(self._owners.get(owner, ()), most)))

    def remove(self, taken: Sequence[QueuedItem[Item]]) -> None:
        """Remove the items that `ready` or `first` gave last."""
        for entry in taken:
            entries = self._owners[entry.request.owner]
            self._forget(entries.popleft())
            if not entries:
                del self._owners[entry.request.owner]

    def unhold(self, removed: Sequence[QueuedItem[Item]]) -> None:
        self.source.unhold([entry.record for entry in removed])

    def _forget(self, entry: QueuedItem[Item]) -> None:
        entry.request.withdraw()
        self._count -= 1
        self._size_bytes -= entry.request.size_bytes

    def _is_slow(self, entry: QueuedItem[Item]) -> bool:
        return bool(entry.request.tier or self._sandbox.tier_of(_kind_of(entry.request.call), entry.request.owner))

    def _drop_revoked(self) -> None:
        """Drop the items of partitions that were revoked. Their new owner reads them again."""
        if self._partitions is self.source.partitions:
            return
        self._partitions, owners, self._owners = self.source.partitions, self._owners, {}
        revoked = []
        for owner, entries in owners.items():
            for entry in entries:
                if self.source.owns(entry.record):
                    self._owners.setdefault(owner, deque()).append(entry)
                else:
                    self._forget(entry)
                    revoked.append(entry)
        self.unhold(revoked)


def _kind_of(call: FunctionCall | None) -> Kind:
    return "expressions" if isinstance(call, ExpressionCall) else "triggers"


def _limit_bytes(entries: list[QueuedItem[Item]]) -> list[QueuedItem[Item]]:
    size_bytes = 0
    for taken, entry in enumerate(entries, 1):
        if (size_bytes := size_bytes + entry.request.size_bytes) >= _BATCH_BYTES:
            return entries[:taken]
    return entries
