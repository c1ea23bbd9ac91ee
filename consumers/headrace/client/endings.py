"""Reading how runs ended. Callers that ask at the same moment share two queries."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import msgspec

from headrace.model.encrypted import KeyMissing
from headrace.model.journal import Ended
from headrace.model.payloads import with_types
from headrace.model.runs import Failure, Status
from headrace.plumbing.batching import BatchedEach, UnsupervisedTasks
from headrace.store.database import Document
from headrace.store.schema import check_format
from headrace.store.store import Store

_FIELDS = ("v", "error", "last", "expiring", "workflow", "ended", "merged_into")
_AT_ONCE = 500


class RunEnding(NamedTuple):
    """How a run ended. With none of these set, it has not ended, or is being retried."""

    result: bytes | None = None
    error: Failure | None = None
    expired: bool = False
    workflow: str | None = None
    merged_into: str | None = None


class RunEndings:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._read = BatchedEach(UnsupervisedTasks(), self._read_batch, max_items=_AT_ONCE)

    async def of(self, key: str) -> RunEnding:
        head, ended = await self._read(key)
        if head is None:
            return RunEnding(expired=True)
        check_format(head)
        ending = RunEnding(expired="expiring" in head, workflow=head.get("workflow") or None)
        if "merged_into" in head:
            return ending._replace(merged_into=head["merged_into"])
        if "error" in head:
            return ending._replace(error=msgspec.convert(head["error"], Failure))
        if ended is not None and ended.status is Status.COMPLETED and "ended" in head:
            return ending._replace(result=with_types(ended.result, ended.types))
        return ending

    async def _read_batch(self, keys: list[str]) -> list[tuple[Document | None, Ended | None]]:
        store = self._store
        if len(keys) == 1:
            # One run's last page can be found without its head, so reading both at once saves a round trip.
            with suppress(KeyMissing):
                heads, ended = await asyncio.gather(store.heads.peek(keys, _FIELDS), store.journal.ending(keys[0]))
                return [(heads.get(keys[0]), ended)]
        heads = await store.heads.peek(keys, _FIELDS)
        lasts = {key: head["last"] for key, head in heads.items() if "last" in head and "error" not in head}
        endings = await store.journal.endings(lasts)
        return [(heads.get(key), endings.get(key)) for key in keys]
