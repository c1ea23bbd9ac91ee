"""Reading how runs ended. Callers that ask at the same moment share two queries."""

import asyncio
from typing import NamedTuple

import msgspec

from headrace.model.journal import Ended
from headrace.model.runs import Failure, Status
from headrace.store.database import Document
from headrace.store.schema import check_format
from headrace.store.store import Store

_FIELDS = ("v", "error", "last", "expiring")
_AT_ONCE = 500


class Outcome(NamedTuple):
    """With none of these set, the run is being retried."""

    result: msgspec.Raw | None = None
    error: Failure | None = None
    expired: bool = False


class Outcomes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._asked: list[tuple[str, asyncio.Future[Outcome]]] = []
        self._reading: asyncio.Task[None] | None = None

    async def of(self, key: str) -> Outcome:
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._asked.append((key, future))
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_all())
        return await future

    async def _read_all(self) -> None:
        while self._asked:
            batch, self._asked = self._asked[:_AT_ONCE], self._asked[_AT_ONCE:]
            try:
                heads, endings = await self._read([key for key, _ in batch])
                for key, future in batch:
                    if not future.done():
                        _settle(future, heads.get(key), endings.get(key))
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)

    async def _read(self, keys: list[str]) -> tuple[dict[str, Document], dict[str, Ended | None]]:
        store = self._store
        if len(keys) == 1:
            # A lone caller cares for latency: the last page can be found without the head.
            heads, ending = await asyncio.gather(store.heads.peek(keys, _FIELDS), store.journal.ending(keys[0]))
            return heads, {keys[0]: ending}
        heads = await store.heads.peek(keys, _FIELDS)
        return heads, dict(await store.journal.endings({k: h["last"] for k, h in heads.items() if "last" in h}))


def _settle(future: asyncio.Future[Outcome], head: Document | None, ending: Ended | None) -> None:
    if head is None:
        future.set_result(Outcome(expired=True))
        return
    check_format(head)
    if "error" in head:
        future.set_result(Outcome(error=msgspec.convert(head["error"], Failure)))
    elif ending is not None and ending.status is Status.COMPLETED:
        future.set_result(Outcome(ending.result))
    else:
        future.set_result(Outcome(expired="expiring" in head))
