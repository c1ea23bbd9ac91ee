"""Answering queries from saved state, beside the lane that brought them and not in its way."""

import asyncio
from collections import deque
from collections.abc import Sequence

from msgspec import Raw

from headrace.broker.ports import Source
from headrace.engine.functions import Ask, failed
from headrace.fleet.base import Base
from headrace.fleet.intake import Asked
from headrace.fleet.sandbox import Sandbox
from headrace.fleet.tasks import Batched
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.letters import Reply
from headrace.model.messages import Query
from headrace.model.records import Record
from headrace.model.runs import Failure, failure, scoped
from headrace.store.inbox import mail_id

_KEEP_MS = 600_000
_PATIENCE_SECONDS = 60
_MAX_WAITING = 2000
_AT_ONCE = 32
_BUSY = failure(Code.QUERY_FAILED, f"{_MAX_WAITING:,} queries are waiting on this worker already; ask again later")


class Queries:
    def __init__(self, base: Base, sandbox: Sandbox) -> None:
        self._base = base
        self._sandbox = sandbox
        self._waiting = 0
        # Each holds an entity's state in memory.
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._store = Batched(base.tasks, self._store_answers)

    async def answer(self, asked: Asked) -> None:
        """Returns once the answer, or the reason that there is none, is stored."""
        key = scoped(asked.query.workspace, asked.query.run_id)
        self._waiting += 1
        outcome = _BUSY if self._waiting > _MAX_WAITING else await self._outcome(key, asked.query)
        self._waiting -= 1
        reply = Reply(failure=outcome) if isinstance(outcome, Failure) else Reply(Raw(outcome))
        await self._store([(mail_id(key, f"query:{asked.id}"), reply)])

    async def _outcome(self, key: str, query: Query) -> bytes | Failure:
        async with self._room:
            try:
                call = await self._call(key, query)
            except BadInput as error:
                return failure(error.code, error.message)
            except Refused as error:
                return failure(Code.UNSUPPORTED_VERSION, str(error))
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    outcome: bytes | Failure = (await self._sandbox.run([call]))[0]
            except TimeoutError:
                return failed(call, f"got no turn in the worker's sandbox within {_PATIENCE_SECONDS} s")
            return outcome

    async def _call(self, key: str, query: Query) -> Ask:
        store, missed = self._base.store, None
        while (head := await store.heads.get(key)) is not None and not head.expiring:
            definition = self._base.catalog.newest.get(head.workflow)
            if definition is None:
                raise BadInput(Code.UNKNOWN_WORKFLOW, f"The worker that was asked has no code for {head.workflow}")
            if not definition.is_entity:
                raise BadInput(Code.UNKNOWN_HANDLER, f"{head.workflow} is a workflow, and only entities have queries")
            definition.shape.handler("query", query.name)
            saved = await store.journal.last_saved(key, head.base)
            # A save that compaction removed during the read has a later one, which the head then points to.
            if saved is not None or head.base in (0, missed):
                state = bytes(saved.data) if saved else definition.shape.first_state(head.input)
                return Ask(head.workflow, query.name, state, bytes(query.payload))
            missed = head.base
        raise BadInput(Code.RUN_NOT_FOUND, f"The workspace {query.workspace} has no run {query.run_id}")

    async def _store_answers(self, answers: list[tuple[str, Reply]]) -> None:
        await self._base.store.inbox.answer_queries(answers, _KEEP_MS)


class QuerySource:
    """A source whose commits wait for the queries read before them. Its lane goes on reading meanwhile."""

    def __init__(self, base: Base, queries: Queries, source: Source) -> None:
        self._tasks = base.tasks
        self._queries = queries
        self._source = source
        # Each open query, with the last record of each partition that has been handled since.
        self._open: deque[tuple[asyncio.Task[None], dict[int, Record]]] = deque()

    @property
    def partitions(self) -> frozenset[int]:
        return self._source.partitions

    @property
    def partition_count(self) -> int:
        return self._source.partition_count

    @property
    def joined(self) -> bool:
        return self._source.joined

    @property
    def alive(self) -> bool:
        return self._source.alive

    async def read(self, limit: int) -> list[Record]:
        return await self._source.read(limit)

    def owns(self, record: Record) -> bool:
        return self._source.owns(record)

    async def close(self) -> None:
        await self._source.close()

    async def answer(self, queries: Sequence[Asked]) -> None:
        for asked in queries:
            task = self._tasks.spawn(self._queries.answer(asked))
            task.add_done_callback(self._release)
            self._open.append((task, {}))

    def done(self, records: Sequence[Record]) -> None:
        if self._open:
            self._open[-1][1].update((record.partition, record) for record in records)
        else:
            self._source.done(records)

    def _release(self, _: object) -> None:
        while self._open and (task := self._open[0][0]).done() and not task.cancelled() and not task.exception():
            self._source.done(list(self._open.popleft()[1].values()))
