"""Sources whose lanes read on while some records wait for the sandbox."""

import asyncio
from collections.abc import Sequence

from headrace.broker.ports import ForwardingSource, Source
from headrace.fleet.runtime.tasks import wait_for_event
from headrace.model.records import Record

_LOOK_SECONDS = 1


def position_of(record: Record, offset: int | None = None) -> Record:
    """Copy a record without its payload, keeping only what a source needs to commit it."""
    offset = record.offset if offset is None else offset
    return Record(record.lane, record.partition, offset, 0, None, None, None, record.generation)


class HoldingSource(ForwardingSource):
    """A source whose commits never pass a record that is held.

    While any is held, a read also ends, with no records, when `changed` is set.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.changed = asyncio.Event()
        # Both by partition and generation: how often each offset is held, and the last record that is done.
        self._held: dict[tuple[int, int], dict[int, int]] = {}
        self._last: dict[tuple[int, int], Record] = {}
        self._reading: asyncio.Task[list[Record]] | None = None

    async def read(self, limit: int) -> list[Record]:
        if self._reading is None:
            if not self._held:
                return await self._source.read(limit)
            # It outlives this call, because a read that is cancelled could lose its records.
            self._reading = asyncio.create_task(self._source.read(limit))
            self._reading.add_done_callback(lambda _: self.changed.set())
        if not self._reading.done():
            await self.wait()
        if not self._reading.done():
            return []
        reading, self._reading = self._reading, None
        return reading.result()

    async def wait(self) -> None:
        """Wait until `changed` has been set since the last wait, but at most a second."""
        if not self.changed.is_set():
            await wait_for_event(self.changed, _LOOK_SECONDS)
        self.changed.clear()

    def hold(self, record: Record) -> None:
        if (offsets := self._held.get(key := (record.partition, record.generation))) is None:
            offsets = self._held[key] = {}
        offsets[record.offset] = offsets.get(record.offset, 0) + 1

    def unhold(self, records: Sequence[Record]) -> None:
        for record in records:
            offsets = self._held[key := (record.partition, record.generation)]
            if left := offsets.pop(record.offset) - 1:
                offsets[record.offset] = left
            elif not offsets:
                del self._held[key]
        self._commit()

    def done(self, records: Sequence[Record]) -> None:
        for key, record in {(record.partition, record.generation): record for record in records}.items():
            self._last[key] = position_of(record)
        self._commit()

    async def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()
        await super().close()

    def _commit(self) -> None:
        places = []
        for key, last in list(self._last.items()):
            if held := self._held.get(key):
                places.append(position_of(last, min(last.offset, min(held) - 1)))
            else:
                places.append(self._last.pop(key))
        if places:
            self._source.done(places)
