"""Reading a lane: take what there is room for, store it, and only then let its offsets be committed."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Raw

from headrace.broker.ports import Source
from headrace.engine.rules.capacity import Reservation, Verdict
from headrace.engine.rules.delivery import is_suspect
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.intake.admission import Admitter
from headrace.fleet.intake.arrivals import Arrival
from headrace.fleet.runs.claims import Claimer
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.runtime.tasks import wait_for_event
from headrace.model import topics
from headrace.model.encrypted import split
from headrace.model.errors import BadInput
from headrace.model.large_values import full_size
from headrace.model.letters import Delivery, Kind, Letter
from headrace.model.logs import log
from headrace.model.messages import Cancel, Query, Resume, Signal, Start, decode_message, delivery_attempt, message_id
from headrace.model.records import ENCRYPTED, Outgoing, Record
from headrace.model.runs import Head, Status, failure, scoped
from headrace.sdk.catalog import Catalog
from headrace.store.store import Store

# A quarter of a lane's slots, so that MongoDB stores one batch while the worker runs another.
BATCH = 250
# Starts that join groups take no slots, and fill whole batches at once if many are read together.
_BATCH_OF_GROUPED = 2000
_RECHECK_SECONDS = 0.05


class Asked(NamedTuple):
    query: Query
    id: str


# What a record asks for: a start, a stored run to continue, mail, a query, or a dead letter.
Work = Arrival | Head | Delivery | Asked | Outgoing
# Per record, in order, the work that it brings.
Translate = Callable[[Sequence[Record]], Awaitable[list[tuple[Record, Work]]]]


class Suspects(Protocol):
    def offer(self, head: Head) -> None:
        """Run it in quarantine. One that is dropped here is simply sent again."""


class Intake:
    """`lane` is None for Control, which has no slots and so never waits."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        policy: PolicyCache,
        metrics: Metrics,
        mail_delivery: MailDelivery,
        claimer: Claimer,
        admitter: Admitter,
        dead_letters: DeadLetters,
        answer: Callable[[Sequence[Asked]], Awaitable[None]],
        source: Source,
        lane: Lane | None,
        suspects: Suspects | None = None,
        translate: Translate | None = None,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._policy = policy
        self._metrics = metrics
        self._mail_delivery = mail_delivery
        self._claimer = claimer
        self._admitter = admitter
        self._dead_letters = dead_letters
        self._answer = answer
        self.source = source
        self.lane = lane
        self._suspects = suspects
        self._translate = translate or self._decode
        # Held from storing a batch until it may be committed.
        self.storing = asyncio.Lock()

    async def run(self) -> None:
        limit, is_grouped = BATCH, self._admitter.grouping.concerns
        while True:
            records = deque(await self.source.read(limit))
            await self._policy.refresh()
            counter = self._metrics.messages.labels(topics.label(records[0].lane))
            work = deque(await self._translate(list(records)))
            await self._admitter.flow_starts.prepare([each for _, each in work if type(each) is Arrival])
            limit = (
                _BATCH_OF_GROUPED if work and all(isinstance(e, Arrival) and is_grouped(e) for _, e in work) else BATCH
            )
            while records:
                async with self.storing:
                    await self._store_batch(self._take(work))
                    handled = []
                    while records and not (work and records[0] is work[0][0]):
                        handled.append(records.popleft())
                    self.source.done(handled)
                    counter.inc(len(handled))
                if work and self.lane is not None:
                    # Even if some fitted: runs that are taken directly would otherwise get the room first.
                    self.lane.note_crowded()
                    if not handled:
                        await wait_for_event(self.lane.eased, _RECHECK_SECONDS)
                        await self._policy.refresh()
                        work = deque(each for each in work if self.source.owns(each[0]))

    async def offer_parked(self, heads: Sequence[Head]) -> None:
        """Claim those that there is room for. The rest stay parked until the next look."""
        batch = _Batch()
        for head in heads:
            self._plan_resume(head, batch, self._store.now())
        async with self.storing:
            await self._store_batch(batch)

    async def _decode(self, records: Sequence[Record]) -> list[tuple[Record, Work]]:
        decoded = [(record, each) for record in records if (each := self._work_of(record)) is not None]
        keys = [scoped(each.workspace, each.run_id) for _, each in decoded if isinstance(each, Resume)]
        heads, newer = await self._store.heads.read(keys) if keys else ({}, [])
        if newer:
            log.error("run.format_is_newer", runs=newer[:10], remedy="upgrade this worker")
        work: list[tuple[Record, Work]] = []
        for record, each in decoded:
            if not isinstance(each, Resume):
                work.append((record, each))
            elif (head := heads.get(key := scoped(each.workspace, each.run_id))) and head.epoch == each.epoch:
                del heads[key]
                if head.status in (Status.ENQUEUED, Status.WAITING):
                    work.append((record, head))
        return work

    def _work_of(self, record: Record) -> Work | Resume | None:
        value, encrypted = record.value, b""
        if record.headers and ENCRYPTED in record.headers:
            value, encrypted = split(value or b"")
        try:
            message = decode_message(value)
            attempt = delivery_attempt(record)
        except BadInput as error:
            return self._dead_letters.of_record(record, failure(error.code, error.message))
        if isinstance(message, Start):
            if encrypted:
                message.input = Raw(encrypted)
            return Arrival(record, message, message.run_id or message_id(record), attempt, None, False, bool(encrypted))
        if isinstance(message, Resume):
            return message
        if self._dead_letters.drops(message.workspace, record.timestamp_ms):
            return None
        identity = message.id or message_id(record)
        if isinstance(message, Query):
            message.payload = Raw(encrypted) if encrypted else message.payload
            return Asked(message, identity)
        if isinstance(message, Cancel):
            letter = Letter("cancel", identity, force=message.force)
        else:
            kind: Kind = "signal" if isinstance(message, Signal) else "update"
            letter = Letter(kind, identity, message.name, message.payload, types=message.types)
        return Delivery(scoped(message.workspace, message.run_id), letter, None, encrypted)

    def _take(self, work: deque[tuple[Record, Work]]) -> "_Batch":
        """As much from the front as there is room for."""
        batch, now = _Batch(), self._store.now()
        while work:
            each = work[0][1]
            if isinstance(each, Arrival):
                if not self._plan_start(each, batch, now):
                    break
            elif isinstance(each, Head):
                if not self._plan_resume(each, batch, now):
                    break
            elif isinstance(each, Delivery):
                batch.mail.append(each)
            elif isinstance(each, Asked):
                batch.queries.append(each)
            else:
                batch.dead.append(each)
            work.popleft()
        return batch

    def _plan_start(self, arrival: Arrival, batch: "_Batch", now: int) -> bool:
        lane, start = self.lane, arrival.start
        if lane is not None and self._admitter.wants_reservation(arrival, lane.name, now):
            answer = lane.admit(
                start.workspace, self._catalog.known_name(start.workflow), full_size(start.input, start.types), now
            )
            if isinstance(answer, Reservation):
                arrival.reservation = answer
            elif answer is Verdict.WAIT:
                return False
            else:
                arrival.over_share = True
        batch.starts.append(arrival)
        return True

    def _plan_resume(self, head: Head, batch: "_Batch", now: int) -> bool:
        """A resume that is passed over leaves its head as it is, and `ResumeSender` sends it again."""
        lane = self.lane
        if is_suspect(head.attempt):
            if self._suspects is not None:
                self._suspects.offer(head)
        elif lane is not None:
            answer = lane.admit(head.workspace, self._catalog.known_name(head.workflow), head.size, now)
            if answer is Verdict.WAIT:
                return False
            if isinstance(answer, Reservation):
                batch.claims.append((head, answer))
        return True

    async def _store_batch(self, batch: "_Batch") -> None:
        try:
            if batch.starts:
                await self._admitter.admit(batch.starts, self.lane)
            if batch.mail:
                await self._mail_delivery.deliver(batch.mail)
        except BaseException:
            if self.lane is not None:
                for _, reservation in batch.claims:
                    self.lane.free(reservation)
            raise
        if batch.claims and self.lane is not None:
            await self._claimer.claim(self.lane, batch.claims)
        if batch.queries:
            await self._answer(batch.queries)
        if batch.dead:
            await self._dead_letters.write(batch.dead)


class _Batch:
    def __init__(self) -> None:
        self.starts: list[Arrival] = []
        self.claims: list[tuple[Head, Reservation]] = []
        self.mail: list[Delivery] = []
        self.queries: list[Asked] = []
        self.dead: list[Outgoing] = []
