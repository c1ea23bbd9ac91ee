"""A lane's source as its reader sees it: a reader that fails and starts again gets what it had not finished."""

from collections.abc import Callable, Sequence

from headrace.broker.ports import ForwardingSource, Source
from headrace.model.records import Record


class RereadSource(ForwardingSource):
    def __init__(self, source: Source, on_progress: Callable[[], None]) -> None:
        super().__init__(source)
        self._on_progress = on_progress
        # Handed out, and not known to be done when the last batch was.
        self._open: list[Record] = []
        self._last_done: dict[int, Record] = {}
        self._again: list[Record] = []

    def rewind(self) -> None:
        self._again, self._open = [*self._open, *self._again], []

    async def read(self, limit: int) -> list[Record]:
        self._open = list(filter(self._is_open, self._open))
        self._again = list(filter(self._is_open, self._again))
        if self._again:
            records, self._again = self._again[:limit], self._again[limit:]
        else:
            if not self._open:
                self._on_progress()
            records = await self._source.read(limit)
        self._open += records
        return records

    def done(self, records: Sequence[Record]) -> None:
        lasts = {(record.partition, record.generation): record for record in records}
        self._last_done.update((record.partition, record) for record in lasts.values() if self.owns(record))
        self._source.done(records)
        if records:
            self._on_progress()

    def _is_open(self, record: Record) -> bool:
        last = self._last_done.get(record.partition)
        done = last is not None and last.generation == record.generation and last.offset >= record.offset
        return not done and self.owns(record)
