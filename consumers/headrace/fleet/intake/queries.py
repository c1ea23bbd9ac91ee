"""Answering queries from saved state, without holding up the lane that brought them."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from headrace.broker.ports import ForwardingSource, Source
from headrace.engine.rules.functions import QueryCall
from headrace.fleet.intake.reader import Asked
from headrace.fleet.isolation.sandbox import Request, Sandbox
from headrace.fleet.runtime.holding import position_of
from headrace.fleet.runtime.supervision import cause_of
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.letters import Reply, reply_of
from headrace.model.logs import log
from headrace.model.messages import Query
from headrace.model.payloads import types_of, with_types
from headrace.model.records import Record
from headrace.model.runs import Failure, failure, scoped
from headrace.plumbing.batching import Batched
from headrace.sdk.catalog import Catalog
from headrace.store.inbox import mail_id
from headrace.store.saved_state import read_saved_state
from headrace.store.store import Store

MAX_WAITING = 2000
MAX_WAITING_BYTES = 16_000_000
_KEEP_MS = 600_000
_TIMEOUT_SECONDS = 60
# Queries at work, each with an entity's state in memory, per tier of the sandbox. No workspace can fill a tier.
_AT_ONCE = (18, 8, 8)
_AT_ONCE_PER_WORKSPACE = 6
_BUSY = failure(Code.QUERY_FAILED, "Too many of this workspace's queries are waiting on the worker; ask again later")
_LATE = failure(Code.QUERY_FAILED, f"The query got no turn in the worker's sandbox within {_TIMEOUT_SECONDS} s")


@dataclass(slots=True)
class _PendingQuery:
    asked: Asked
    request: Request
    until: float
    on_answered: Callable[[], None]
    # What it counts against MAX_WAITING_BYTES. Small ones count a minimum, which bounds their number.
    weight: int


class Queries:
    def __init__(
        self, store: Store, catalog: Catalog, tasks: Tasks, monotonic: Callable[[], float], sandbox: Sandbox
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._tasks = tasks
        self._monotonic = monotonic
        self._sandbox = sandbox
        # By workspace, in the order of their turns.
        self._waiting: dict[str, deque[_PendingQuery]] = {}
        self._weights: Counter[str] = Counter()
        self._weight = 0
        self._at_work: Counter[str] = Counter()
        self._in_tier = [0] * len(_AT_ONCE)
        self._store_together = Batched(tasks, self._store_answers)

    async def take(self, queries: Sequence[Asked], on_answered: Callable[[], None]) -> None:
        """Queue queries to be answered. `on_answered` is called for each, once its answer or failure is stored."""
        until = self._monotonic() + _TIMEOUT_SECONDS
        for asked in queries:
            workspace = asked.query.workspace
            # The payload is a view of its record, which may be far larger.
            asked.query.payload = asked.query.payload.copy()
            weight = max(len(asked.query.payload), MAX_WAITING_BYTES // MAX_WAITING)
            request = Request(None, 0, workspace, workspace, asyncio.Event())
            question = _PendingQuery(asked, request, until, on_answered, weight)
            self._queue(question).append(question)
        self._start_some()
        refused = []
        while self._weight > MAX_WAITING_BYTES:
            refused.append(self._unqueue(max(self._weights, key=self._weights.__getitem__), deque.pop))
        if refused:
            await asyncio.shield(self._tasks.spawn(self._reply(refused, _BUSY)))

    def _queue(self, question: _PendingQuery) -> deque[_PendingQuery]:
        """Count it as waiting, and give the queue to put it in."""
        self._weights[question.request.owner] += question.weight
        self._weight += question.weight
        return self._waiting.setdefault(question.request.owner, deque())

    def _unqueue(self, workspace: str, pop: Callable[[deque[_PendingQuery]], _PendingQuery]) -> _PendingQuery:
        question = pop(self._waiting[workspace])
        self._weights[workspace] -= question.weight
        self._weight -= question.weight
        if not self._waiting[workspace]:
            del self._waiting[workspace], self._weights[workspace]
        return question

    def _start_some(self) -> None:
        """Start a query of each workspace in turn, for as long as there is room."""
        turns = deque(self._waiting)
        while turns:
            workspace = turns.popleft()
            tier = max(self._waiting[workspace][0].request.tier, self._sandbox.tier_of("queries", workspace))
            if self._in_tier[tier] >= _AT_ONCE[tier] or self._at_work[workspace] >= _AT_ONCE_PER_WORKSPACE:
                continue
            question = self._unqueue(workspace, deque.popleft)
            question.request.tier = tier
            self._in_tier[tier] += 1
            self._at_work[workspace] += 1
            self._tasks.spawn(self._answer(question)).add_done_callback(partial(self._ended, question, tier))
            if workspace in self._waiting:
                self._waiting[workspace] = self._waiting.pop(workspace)
                turns.append(workspace)

    def _ended(self, question: _PendingQuery, tier: int, task: asyncio.Task[None]) -> None:
        self._in_tier[tier] -= 1
        self._at_work -= Counter([question.request.owner])
        if not self._tasks.closed:
            if task.cancelled():
                self._queue(question).appendleft(question)
            self._start_some()

    async def _answer(self, question: _PendingQuery) -> None:
        try:
            async with asyncio.timeout(question.until - self._monotonic()):
                outcome = await self._outcome(question)
        except TimeoutError:
            outcome = _LATE
        except BadInput as error:
            outcome = failure(error.code, error.message)
        except KeyMissing as error:
            outcome = failure(Code.KEY_MISSING, f"On the worker: {error}")
        except Refused as error:
            outcome = failure(Code.UNSUPPORTED_VERSION, str(error))
        except Exception as error:
            query = question.asked.query
            log.error("query.failed", workspace=query.workspace, run=query.run_id, cause=cause_of(error))
            outcome = failure(Code.QUERY_FAILED, f"The entity's state could not be read: {cause_of(error)}")
        if outcome is None:
            # The sandbox moved it to a slower tier. It waits for room there without keeping the entity's state in
            # memory.
            self._queue(question).appendleft(question)
        else:
            await self._reply([question], outcome)

    async def _outcome(self, question: _PendingQuery) -> bytes | Failure | None:
        call, earlier = await self._call(question.asked.query), question.request
        if self._sandbox.tier_of("queries", earlier.owner) > earlier.tier:
            return None
        size_bytes = len(call.state) + len(call.argument)
        request = replace(earlier, call=call, size_bytes=size_bytes, changed=asyncio.Event(), may_move=False)
        question.request = request
        self._sandbox.submit("queries", request)
        try:
            await request.changed.wait()
        finally:
            request.withdraw()
        outcome: bytes | Failure | None = request.result
        return outcome

    async def _call(self, query: Query) -> QueryCall:
        head, saved = await read_saved_state(self._store, scoped(query.workspace, query.run_id))
        if head is None or head.expiring:
            raise BadInput(Code.RUN_NOT_FOUND, f"The workspace {query.workspace} has no run {query.run_id}")
        definition = self._catalog.newest.get(head.workflow)
        if definition is None:
            raise BadInput(Code.UNKNOWN_WORKFLOW, f"The worker that was asked has no code for {head.workflow}")
        if not definition.is_entity:
            raise BadInput(Code.UNKNOWN_HANDLER, f"{head.workflow} is a workflow, and only entities have queries")
        definition.shape.handler("query", query.name)
        argument = decrypted(bytes(query.payload), "The argument")
        state = (
            with_types(saved.data, saved.types)
            if saved
            else definition.shape.first_state(with_types(decrypted(head.input, "The input"), head.types))
        )
        return QueryCall(head.workflow, query.name, bytes(state), argument, types_of(state), query.types)

    async def _reply(self, questions: Sequence[_PendingQuery], outcome: bytes | Failure) -> None:
        reply = Reply(failure=outcome) if isinstance(outcome, Failure) else reply_of(outcome)
        askers = [question.asked for question in questions]
        ids = [mail_id(scoped(query.workspace, query.run_id), f"query:{id}") for query, id in askers]
        try:
            await self._store_together([(id, reply) for id in ids])
        except Exception as error:
            # A query changes nothing, so its caller may time out and ask again. The lane's commits must go on.
            log.error("query.not_answered", queries=len(ids), cause=cause_of(error))
        for question in questions:
            question.on_answered()

    async def _store_answers(self, answers: list[tuple[str, Reply]]) -> None:
        await self._store.inbox.answer_queries(answers, _KEEP_MS)


@dataclass(slots=True, eq=False)
class _ReadBatch:
    """Queries that were read together, and the last record of each partition that has been handled since."""

    unanswered: int
    handled: dict[tuple[int, int], Record]


class QuerySource(ForwardingSource):
    """A source whose commits wait for the queries read before them. Its lane goes on reading meanwhile."""

    def __init__(self, queries: Queries, source: Source) -> None:
        super().__init__(source)
        self._queries = queries
        self._open: list[_ReadBatch] = []

    async def answer(self, queries: Sequence[Asked]) -> None:
        if queries:
            self._open.append(span := _ReadBatch(len(queries), {}))
            await self._queries.take(queries, partial(self._answered, span))

    def done(self, records: Sequence[Record]) -> None:
        if self._open:
            self._open[-1].handled.update(((each.partition, each.generation), position_of(each)) for each in records)
        else:
            self._source.done(records)

    def _answered(self, span: _ReadBatch) -> None:
        span.unanswered -= 1
        if not span.unanswered:
            index = self._open.index(span)
            del self._open[index]
            if index:
                self._open[index - 1].handled |= span.handled
            else:
                self._source.done(list(span.handled.values()))
