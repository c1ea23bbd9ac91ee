"""Reading a user's topic through its trigger functions."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count, groupby
from typing import Literal, NamedTuple

from msgspec.structs import replace

from headrace.broker.ports import ForwardingSource, Source
from headrace.broker.prefetch import weight
from headrace.engine.rules.functions import DecodeCall, IdentifyCall
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.runtime.holding import HoldingSource, position_of
from headrace.fleet.triggers.trigger_queue import MAX_ENTRIES, QueuedItem, TriggerQueue
from headrace.model.errors import BadInput
from headrace.model.messages import decode_value
from headrace.model.payloads import NULL
from headrace.model.records import Record
from headrace.model.runs import Failure, failure
from headrace.sdk.triggers import OnTopic

# The owner of what has no workspace, or needs no function to find it.
_NOBODY = ""


class TopicListener(NamedTuple):
    workflow: str
    position: int
    trigger: OnTopic
    # Whether the workflow's input may be None, which is what a tombstone then gives.
    takes_none: bool = False


class ListenerValue(NamedTuple):
    """A record's value for one listener, or the reason that it has none. With neither, nobody listens."""

    listener: TopicListener | None = None
    value: bytes | Failure | None = None


class ResolvingSource(ForwardingSource):
    """A source that holds each record back until trigger functions have given its runs' workspaces and ids.

    Later records may overtake one that waits for the sandbox. The lane needs offsets that rise, so it is given stand-in
    records with offsets of their own.
    """

    def __init__(
        self,
        monotonic: Callable[[], float],
        sandbox: Sandbox,
        source: Source,
        lane: str,
        listeners_of: Callable[[Record], list[TopicListener]],
    ) -> None:
        self._holding = HoldingSource(source)
        super().__init__(self._holding)
        self._listeners_of = listeners_of
        # First the value is decoded, then the workspace is found, and then the id, in that workspace's turn.
        self._awaiting_value: TriggerQueue[ListenerValue] = TriggerQueue(monotonic, sandbox, self._holding, turn=lane)
        self._awaiting_workspace: TriggerQueue[ListenerValue] = TriggerQueue(
            monotonic, sandbox, self._holding, turn=lane
        )
        self._awaiting_run_id: TriggerQueue[ListenerValue] = TriggerQueue(monotonic, sandbox, self._holding)
        # Records that were read and are not yet queued. They are kept here, so that an exception loses none.
        self._unqueued: list[Record] = []
        self._offsets = count()
        self._by_stand_in: dict[int, list[QueuedItem[ListenerValue]]] = {}

    def entries_of(self, stand_in: Record) -> list[QueuedItem[ListenerValue]]:
        return self._by_stand_in[stand_in.offset]

    async def read(self, limit: int) -> list[Record]:
        for offset in [offset for offset, entries in self._by_stand_in.items() if not self.owns(entries[0].record)]:
            self._awaiting_run_id.unhold(self._by_stand_in.pop(offset))
        while True:
            while not self._awaiting_workspace.full and (decoded := self._awaiting_value.ready(MAX_ENTRIES)):
                self._awaiting_value.remove(decoded)
                for entry in decoded:
                    self._find_workspace(entry)
                self._awaiting_value.unhold(decoded)
            while not self._awaiting_run_id.full and (placed := self._awaiting_workspace.ready(MAX_ENTRIES)):
                self._awaiting_workspace.remove(placed)
                for entry in placed:
                    self._find_run_id(entry)
                self._awaiting_workspace.unhold(placed)
            if named := self._awaiting_run_id.ready(limit):
                self._awaiting_run_id.remove(named)
                return [
                    self._make_stand_in(list(entries)) for _, entries in groupby(named, lambda entry: id(entry.record))
                ]
            if not self._awaiting_workspace.full and self._awaiting_value.ready(1):
                continue
            if self._awaiting_value.full or self._awaiting_workspace.full or self._awaiting_run_id.full:
                await self._holding.wait()
            else:
                self._unqueued = self._unqueued or await self._holding.read(limit)
                for record in self._unqueued:
                    self._find_values(record)
                self._holding.done(self._unqueued)
                self._unqueued = []
                # Reading a backlog never has to wait, and the other lanes share this loop.
                await asyncio.sleep(0)

    def done(self, records: Sequence[Record]) -> None:
        self._awaiting_run_id.unhold([entry for each in records for entry in self._by_stand_in.pop(each.offset, ())])

    def _find_values(self, record: Record) -> None:
        listeners, size_bytes = self._listeners_of(record), weight(record)
        json: bytes | Failure | None = None
        if any(each.trigger.decode is None for each in listeners) or record.value is None:
            try:
                json = decode_value(record.value)
            except BadInput as error:
                json = failure(error.code, error.message)
        items = [(each, NULL if record.value is None and each.takes_none else json) for each in listeners]
        decodes = record.value is not None and any(each.trigger.decode for each in listeners)
        if not decodes and not any(isinstance(value, bytes) for _, value in items):
            # One dead letter does for all of them.
            return self._awaiting_value.add(
                _NOBODY, ListenerValue(None, json if items else None), record, None, size_bytes
            )
        for listener, value in items:
            owner, call = _NOBODY, None
            if listener.trigger.decode is not None and record.value is not None:
                owner, call = _sender(record, listener), DecodeCall(listener.workflow, listener.position, record.value)
            self._awaiting_value.add(
                owner, ListenerValue(listener, value), record, call, size_bytes + len(record.value or b"")
            )

    def _find_workspace(self, entry: QueuedItem[ListenerValue]) -> None:
        (listener, value), record = entry.item, entry.record
        value = value if entry.request.result is None else entry.request.result
        owner, call = _NOBODY, None
        if listener is not None and isinstance(value, bytes) and callable(listener.trigger.workspace):
            owner, call = _sender(record, listener), _identify(listener, record, value, "workspace")
        self._awaiting_workspace.add(owner, ListenerValue(listener, value), record, call, entry.request.size_bytes)

    def _find_run_id(self, entry: QueuedItem[ListenerValue]) -> None:
        (listener, value), record, found = entry.item, entry.record, entry.request.result
        workspace, call = _NOBODY, None
        if isinstance(found, Failure):
            value = found
        elif listener is not None and isinstance(value, bytes):
            workspace = found[0] if found else str(listener.trigger.workspace)
            if listener.trigger.run_id is not None:
                call = _identify(listener, record, value, "run_id")
        self._awaiting_run_id.add(workspace, ListenerValue(listener, value), record, call, entry.request.size_bytes)

    def _make_stand_in(self, entries: list[QueuedItem[ListenerValue]]) -> Record:
        stand_in = position_of(entries[0].record, next(self._offsets))
        self._by_stand_in[stand_in.offset] = entries
        return stand_in


def _sender(record: Record, listener: TopicListener) -> str:
    """Whose record it is cannot be known yet, so its key stands for its tenant."""
    return f"/{record.lane}/{listener.workflow}/{record.partition}/{hash(record.key or record.offset)}"


def _identify(
    listener: TopicListener, record: Record, value: bytes, only: Literal["workspace", "run_id"]
) -> IdentifyCall:
    """The function is given what `decode` gives, which only the process that calls it can have."""
    if listener.trigger.decode is not None and record.value is not None:
        return IdentifyCall(listener.workflow, listener.position, record, NULL, only)
    return IdentifyCall(listener.workflow, listener.position, replace(record, value=None), value, only)
