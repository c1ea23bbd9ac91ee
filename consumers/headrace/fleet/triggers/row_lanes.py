"""The WorkSheet lanes: row changes become starts and dates, and those of a flood or a slow workspace move aside."""

import asyncio
from collections.abc import Callable, Container, Sequence
from math import inf

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from headrace.broker.ports import Broker, Source
from headrace.broker.prefetch import weight
from headrace.engine.rules import matching, row_dates
from headrace.engine.rules.date_changes import date_change
from headrace.engine.rules.flood import FloodDetector
from headrace.engine.rules.flow_rows import FlowChange, Lacking, Verdict, verdict_of
from headrace.engine.rules.functions import ExpressionCall, RowFilterCall
from headrace.engine.rules.matching import PartitionOrder, RowIndex, RowListener
from headrace.engine.rules.row_dates import DateChange, Outcome
from headrace.fleet.effects.dead_letters import DeadLetters, send_surely
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.holding import HoldingSource
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.triggers.date_writer import DateWriter
from headrace.fleet.triggers.flow_index import BatchFlows
from headrace.fleet.triggers.trigger_queue import TriggerQueue
from headrace.model import records, topics
from headrace.model.durations import DAY_MS, parse_rate
from headrace.model.errors import BadInput, Code
from headrace.model.features import Feature
from headrace.model.logs import log
from headrace.model.messages import MAX_CAUSE_DEPTH, Row, RowMessage, Start, decode_rows, encode_message, message_id
from headrace.model.records import Headers, Outgoing, Record
from headrace.model.runs import Failure, failure
from headrace.model.settings import Settings
from headrace.plumbing.log_limiter import LogLimiter
from headrace.sdk.catalog import Catalog
from headrace.sdk.steps import chain_of

FLOOD = "worksheet_flood"
SLOW = "slow_trigger"
_BATCH = 2000
# A record may hold thousands of bad rows. Past either bound, their letters are sent.
_PENDING = 2000
_PENDING_BYTES = 4_000_000
# How long a workspace's match may wait for its `when` before all of its matches move aside. The shorter time is for
# a workspace that is known to be slow, on a lane that can read no further.
_OVERDUE_SECONDS = 30
_OVERDUE_WHEN_FULL_SECONDS = 2
_LOG_AGAIN_SECONDS = 30
_NULL = Raw(b"null")
_UNSET_DATES = {
    "unreadable": "its field is not an ISO 8601 date, or seconds or milliseconds since 1970",
    "over_cap": "the workspace has `max_pending_dates` already; raise that, and redrive the dead letters",
    "upgrading": "a worker of an earlier release is alive; run `headrace watch --backfill` after the upgrade",
}


class _Event(Struct, gc=False):
    record: Record
    message: RowMessage
    id: str
    # For a row of a batch, its position and its JSON.
    within: tuple[int, Raw] | None = None


class _Match(Struct, gc=False):
    event: _Event
    row_id: str
    listener: RowListener
    change: bytes
    date: DateChange | None = None
    # The types of a flow's input.
    types: str = ""
    only_python: bool = False
    is_asked: bool = False


class _Pending:
    def __init__(self) -> None:
        self.dead: list[Outgoing] = []
        self.dates: list[tuple[DateChange, _Match]] = []
        self.size_bytes = 0
        # What is to be sent, and for which event and workflow.
        self.outgoing: list[tuple[Outgoing, _Event, str | None]] = []

    @property
    def full(self) -> bool:
        return len(self.dead) + len(self.dates) > _PENDING or self.size_bytes > _PENDING_BYTES


class RowLanes:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        broker: Broker,
        metrics: Metrics,
        now: Callable[[], int],
        monotonic: Callable[[], float],
        dead_letters: DeadLetters,
        sandbox: Sandbox,
        features: Container[str],
        policy: PolicyCache,
        dates: DateWriter,
        flows: FlowDirectory,
    ) -> None:
        self._flows = flows
        self._dates = dates
        self._policy = policy
        self._settings = settings
        self._broker = broker
        self._metrics = metrics
        self._now = now
        self._monotonic = monotonic
        self._dead_letters = dead_letters
        self._sandbox = sandbox
        self._features = features
        self.index = RowIndex(catalog)
        self._queues: dict[str, TriggerQueue[_Match]] = {}
        self._order = PartitionOrder()
        self._log_limiter = LogLimiter(_LOG_AGAIN_SECONDS)
        counter = metrics.counter
        self._rows = counter("row_events", "Row changes compared with triggers", "lane")
        self._fired = counter("row_matches", "Starts sent for row changes", "workflow")
        self._moved = counter("row_events_moved", "Row changes moved to the Router", "worksheet")
        self._dated = counter("row_dates", "Row changes that date triggers read", "workflow", "outcome")
        self._lacking = counter(
            "flow_trigger_fields_missing", "Times that a flow's `when` read a field that a row lacks"
        )
        self._stopped = counter("trigger_loops_stopped", "Matches that the loop guard stopped", "workflow", "reason")

    def source(self, lane: str, subscription: Source) -> Source:
        """Wrap a subscription for `serve`, so that its commits wait for the matches that are in the sandbox."""
        self._queues[lane] = TriggerQueue(self._monotonic, self._sandbox, HoldingSource(subscription))
        return self._queues[lane].source

    async def serve(self, source: Source, lane: str, busy: asyncio.Lock) -> None:
        """Read a lane for ever, turning row changes into starts.

        `busy` is held while something is half sent. After an exception, give it again the records not yet done.
        """
        rate = None if lane == topics.ROWS_ROUTER else parse_rate(self._settings.worksheets.flood)
        flood = None if rate is None else FloodDetector(rate)
        queue = self._queues[lane]
        batch: list[Record] = []
        while True:
            async with busy:
                if batch:
                    share = len(source.partitions) / source.partition_count if source.partition_count else 1.0
                    await self._handle(batch, queue, flood, share)
                    source.done(batch)
                    self._metrics.messages.labels(lane).inc(len(batch))
                await self._send_ready(queue, lane)
            # Reading a backlog never has to wait, and the other lanes share this loop.
            await asyncio.sleep(0)
            batch = await source.read(_BATCH)
            await self._policy.refresh()

    async def _handle(
        self, batch: Sequence[Record], queue: TriggerQueue[_Match], flood: FloodDetector | None, share: float
    ) -> None:
        pending, now, rows, messages = _Pending(), self._now(), 0, []
        for record in batch:
            try:
                messages.append((record, decode_rows(record.value)))
            except BadInput as error:
                pending.dead.append(self._dead_letters.of_record(record, failure(error.code, error.message)))
        flows = BatchFlows(await self._flows.load({each.workspace for _, each in messages}), self._monotonic)
        for record, message in messages:
            if self._dead_letters.drops(message.workspace, record.timestamp_ms):
                continue
            many = message.existing or message.rows
            count, worksheet, own = 1 if many is None else len(many), message.worksheet, flows.index(message.workspace)
            at = record.timestamp_ms if record.timestamp_ms > 0 else now
            if (
                flood
                and (worksheet in self.index.worksheets or worksheet in own.worksheets)
                and flood.add(message.workspace, message.worksheet, at, count, share)
            ):
                self._move_flood(pending, record, message, count)
                # Its rows' dates must not fire while the Router has yet to read it.
                if message.existing or not (self.index.dates(worksheet) or own.dates(worksheet)):
                    continue
                matches = None
            else:
                rows, matches = rows + count, queue
            if many is None:
                self._match(pending, matches, flows, own, record, message, message)
            else:
                # A match that waits must not keep the whole batch in memory.
                bare, envelope = replace(record, value=None), replace(message, rows=[], row=_NULL, before=_NULL)
                envelope.existing = [] if message.existing else None
                for position, (data, row, repeat) in enumerate(matching.batch_rows(many)):
                    self._match(pending, matches, flows, own, bare, envelope, row, (position, data), repeat)
                    if pending.full or queue.full:
                        pending = await self._send(pending)
                        await self._send_ready(queue, record.lane)
            if pending.full or queue.full:
                pending = await self._send(pending)
                await self._send_ready(queue, record.lane)
        await self._send(pending)
        self._rows.labels(batch[0].lane).inc(rows)

    def _match(
        self,
        pending: _Pending,
        queue: TriggerQueue[_Match] | None,
        flows: BatchFlows,
        own: RowIndex,
        record: Record,
        message: RowMessage,
        row: Row | RowMessage | BadInput,
        within: tuple[int, Raw] | None = None,
        repeat: int = 0,
    ) -> None:
        """With no queue the event has moved to the Router, and only holds back its row's dates."""
        listeners: list[RowListener] = []
        worksheet = message.worksheet
        if isinstance(row, BadInput):
            return self._refuse(pending, queue, _event(record, message, within, repeat), row)
        for index in (self.index, own):
            if worksheet in index.worksheets:
                try:
                    if queue is not None and message.existing is None:
                        listeners += index.candidates(worksheet, row)
                except BadInput as error:
                    self._refuse(pending, queue, _event(record, message, within, repeat), error)
                listeners += index.dates(worksheet)
        if listeners and record.headers and (only := record.headers.get(records.WORKFLOW)):
            listeners = [each for each in listeners if each.workflow.encode() == only]
        if not listeners:
            return
        event, change = _event(record, message, within, repeat), matching.change_json(message, row)
        size_bytes = len(change) + weight(record) + (len(within[1]) if within else 0)
        if message.cause:
            size_bytes += sum(map(len, message.cause))
        typed = FlowChange(change, row.field_types)
        for each in listeners:
            match = _Match(event, row.row_id or "", each, change)
            match.only_python = not each.of_flow and flows.has(message.workspace, each.workflow)
            if each.name:
                order, lane = row_dates.event_order(record, within[0] if within else 0), _start_lane(record, message)
                match.date = date_change(each, message, row, event.id, record, order, lane, self._now())
                match.date.is_backfill = _is_backfill(message)
            answer: Verdict | RowFilterCall | ExpressionCall = True
            if queue is not None and (match.date is None or match.date.date.time is not None):
                if each.when:
                    answer = flows.ask(message.workspace, typed, each)
                elif each.trigger.when is not None:
                    answer = RowFilterCall(each.workflow, each.position, change)
            call = answer if isinstance(answer, RowFilterCall | ExpressionCall) else None
            if match.date is not None:
                pending.size_bytes += 2 * size_bytes
                # Until there is an answer, the row's date is held back.
                if (queue is None or call or isinstance(answer, Failure)) and not match.date.is_backfill:
                    pending.dates.append((replace(match.date, verdict=None), match))
            if queue is None:
                continue
            if call is None and (match.date is not None or answer is not True):
                self._settle(pending, match, answer)
                continue
            if each.of_flow and match.date is None:
                try:
                    match.change, match.types = typed.input
                except BadInput as error:
                    self._settle(pending, match, failure(error.code, error.message))
                    continue
            match.is_asked = call is not None
            queue.add(message.workspace, match, record, call, size_bytes * (2 if match.date else 1))

    def _refuse(self, pending: _Pending, queue: object, event: _Event, error: BadInput) -> None:
        """An event that has moved to the Router gets its dead letter there."""
        if queue is not None:
            self._write_dead_letters(pending, event, failure(error.code, error.message), None)

    def _settle(self, pending: _Pending, match: _Match, verdict: object) -> None:
        """Act on the answer of a match's `when`."""
        workflow, message = match.listener.workflow, match.event.message
        if isinstance(verdict, Lacking):
            self._lacking.inc()
            if self._log_limiter.allows(("lacking", message.workspace), self._monotonic()):
                ids = {"workspace": message.workspace, "worksheet": message.worksheet, "row": match.row_id}
                log.info("trigger.field_missing", workflow=workflow, **ids, why=str(verdict), outcome="no match")
        if isinstance(verdict, Failure):
            self._write_dead_letters(pending, match.event, verdict, workflow)
        elif match.date is not None:
            pending.dates.append((match.date if verdict else replace(match.date, verdict="unmatched"), match))
        elif verdict:
            self._fire(pending, match)

    async def _send_ready(self, queue: TriggerQueue[_Match], lane: str) -> None:
        """Send the starts that are ready, and wait until the queue has room."""
        while True:
            while ready := queue.ready(_BATCH):
                pending = _Pending()
                for entry in ready:
                    match, verdict = entry.item, entry.request.result if entry.item.is_asked else True
                    if match.is_asked and match.listener.of_flow:
                        verdict = verdict_of(match.listener, verdict)
                    self._settle(pending, match, verdict)
                await self._send(pending)
                queue.remove(ready)
                queue.unhold(ready)
            if lane != topics.ROWS_ROUTER:
                limits = (_OVERDUE_WHEN_FULL_SECONDS, _OVERDUE_SECONDS) if queue.full else (_OVERDUE_SECONDS, inf)
                for workspace in queue.overdue(*limits):
                    await self._move_matches(queue, workspace)
            if not queue.full:
                return
            await queue.source.wait()

    async def _send(self, pending: _Pending) -> _Pending:
        if pending.dates:
            await self._store_dates(pending)
        origins = {id(outgoing): (event, workflow) for outgoing, event, workflow in pending.outgoing}
        for outgoing, refusal in await send_surely(self._broker, [each[0] for each in pending.outgoing]):
            event, workflow = origins[id(outgoing)]
            why = failure(Code.LIMIT_EXCEEDED, f"{outgoing.lane} refused it as too large: {refusal.reason}")
            self._write_dead_letters(pending, event, why, workflow)
        await self._dead_letters.write(pending.dead)
        return _Pending()

    async def _store_dates(self, pending: _Pending) -> None:
        dates = [each for each in pending.dates if not self._policy.is_erased(each[0].date.workspace, each[0].date.at)]
        for (_, match), outcome in zip(dates, await self._dates.write([date for date, _ in dates]), strict=True):
            if outcome is not None:
                self._report_date(pending, match, outcome)

    def _report_date(self, pending: _Pending, match: _Match, outcome: Outcome) -> None:
        message, workflow = match.event.message, match.listener.workflow
        self._dated.labels(match.listener.label, outcome).inc()
        if outcome == "loop" and (loop := matching.loop_of(match.listener, chain := chain_of(message.cause))):
            self._stop_loop(pending, match, loop, chain)
        if (why := _UNSET_DATES.get(outcome)) is None:
            return
        if outcome == "over_cap":
            refusal = failure(Code.LIMIT_EXCEEDED, f"the date of {workflow} was not set: {why}")
            self._write_dead_letters(pending, match.event, refusal, workflow)
        if self._log_limiter.allows((outcome, workflow), self._monotonic()):
            ids = {"workspace": message.workspace, "worksheet": message.worksheet, "row": match.row_id}
            log.warning("row_date.not_set", workflow=workflow, **ids, reason=outcome, why=why)

    def _fire(self, pending: _Pending, match: _Match) -> None:
        record, message, event_id = match.event.record, match.event.message, match.event.id
        workflow = match.listener.workflow
        chain = chain_of(message.cause)
        if (loop := matching.loop_of(match.listener, chain)) is not None:
            return self._stop_loop(pending, match, loop, chain)
        # A workflow of the app may have a flow's name, and no collection's name has a $.
        source = f"${message.worksheet}" if match.listener.of_flow else message.worksheet
        start = Start(
            workspace=message.workspace,
            workflow=workflow,
            run_id=matching.triggered_run_id(workflow, message.workspace, source, event_id, match.row_id),
            input=Raw(match.change),
            types=match.types,
            cause=chain,
            only_python=match.only_python,
        )
        try:
            value = encode_message(start)
        except BadInput as error:
            return self._write_dead_letters(
                pending, match.event, failure(error.code, f"as a start, {error.message}"), workflow
            )
        headers = self._order.headers(record, message.workspace, self._now())
        if record.headers and (trace := record.headers.get(records.TRACEPARENT)):
            headers[records.TRACEPARENT] = trace
        key = matching.start_key(record, message, match.row_id, locked=match.listener.locked)
        outgoing = self._sent_for(record, _start_lane(record, message), key, value, headers or None)
        pending.outgoing.append((outgoing, match.event, workflow))
        self._fired.labels(match.listener.label).inc()

    def _stop_loop(self, pending: _Pending, match: _Match, loop: matching.Loop, chain: Sequence[str]) -> None:
        """Report a match that the loop guard stopped.

        A workflow's write to its own row is routine and is only logged. A chain that is too deep leaves a dead letter.
        """
        message, workflow = match.event.message, match.listener.workflow
        self._stopped.labels(match.listener.label, loop).inc()
        kind = type(match.listener.trigger).__name__
        why = f"{workflow} is not triggered by its own chain"
        why += "" if match.listener.of_flow else f"; {kind}(allow_self=True) would let it be"
        if loop == "depth":
            why = f"{workflow} was not triggered: the depth limit is {MAX_CAUSE_DEPTH}, after {' > '.join(chain)}"
            self._write_dead_letters(pending, match.event, failure(Code.LOOP_DETECTED, why), workflow)
        if self._log_limiter.allows((loop, workflow), self._monotonic()):
            ids = {"workspace": message.workspace, "worksheet": message.worksheet, "row": match.row_id}
            report = log.warning if loop == "depth" else log.info
            report("trigger.loop_stopped", workflow=workflow, **ids, reason=loop, why=why)

    def _move_flood(self, pending: _Pending, record: Record, message: RowMessage, count: int) -> None:
        pending.outgoing.append((self._moved_record(record, FLOOD, {}), _Event(record, message, ""), None))
        self._moved.labels(message.worksheet).inc(count)
        if self._log_limiter.allows((FLOOD, message.worksheet), self._monotonic()):
            limit = self._settings.worksheets.flood
            log.warning("worksheet.flooding", workspace=message.workspace, worksheet=message.worksheet, limit=limit)

    async def _move_matches(self, queue: TriggerQueue[_Match], workspace: str) -> None:
        """Move a slow workspace's waiting matches to the Router, each as one row for one workflow.

        They share a key, and so keep their order.
        """
        log.warning("trigger.slow", workspace=workspace, outcome=f"its waiting matches move to {topics.ROWS_ROUTER}")
        while entries := queue.first(workspace, _BATCH):
            pending = _Pending()
            for entry in entries:
                event, workflow = entry.item.event, entry.item.listener.workflow
                record = replace(_as_own_record(event), key=workspace.encode())
                moved = self._moved_record(record, SLOW, {records.WORKFLOW: workflow.encode()})
                pending.outgoing.append((moved, event, workflow))
                self._moved.labels(event.message.worksheet).inc()
            await self._send(pending)
            queue.remove(entries)
            queue.unhold(entries)

    def _moved_record(self, record: Record, reason: str, more: Headers) -> Outgoing:
        headers = (record.headers or {}) | {
            records.MESSAGE_ID: message_id(record).encode(),
            records.ORIGIN_TOPIC: topics.kafka_topic(record.lane, self._settings.kafka.topic_prefix).encode(),
            records.REDIRECT_REASON: reason.encode(),
            records.EVENT_ORDER: row_dates.event_order(record).encode(),
        }
        return self._sent_for(record, topics.ROWS_ROUTER, record.key, record.value, headers | more)

    def _sent_for(
        self, event: Record, lane: str, key: bytes | None, value: bytes | None, headers: Headers | None
    ) -> Outgoing:
        """Make a record that has the event's own time."""
        if event.timestamp_ms <= 0:
            return Outgoing(lane, key, value, headers)
        if Feature.EVENT_TIMES in self._features:
            return Outgoing(lane, key, value, headers, event.timestamp_ms)
        # An older worker knows only Kafka's timestamp, and would count a whole backlog against the present hour's hard
        # limit. So the event's time stays there too, as far back as leaves the record most of its life.
        return Outgoing(lane, key, value, headers, event.timestamp_ms, max(event.timestamp_ms, self._now() - DAY_MS))

    def _write_dead_letters(self, pending: _Pending, event: _Event, why: Failure, workflow: str | None) -> None:
        if event.within is not None:
            why = failure(why.code, f"rows[{event.within[0]}]: {why.message}", why.type)
        headers = {records.WORKSPACE: event.message.workspace.encode()}
        if workflow is not None:
            headers[records.WORKFLOW] = workflow.encode()
        record = _as_own_record(event)
        pending.dead.append(self._dead_letters.of_record(record, why, headers))
        pending.size_bytes += weight(record)


def _event(record: Record, message: RowMessage, within: tuple[int, Raw] | None, repeat: int) -> _Event:
    event_id = matching.repeated_event_id(message.id or message_id(record), repeat)
    return _Event(record, message, event_id, within and (within[0], within[1].copy()))


def _as_own_record(event: _Event) -> Record:
    """Make a batch's row into a record of its own, so that handling it again repeats no other row."""
    order = row_dates.event_order(event.record, event.within[0] if event.within else None)
    record = replace(event.record, headers=(event.record.headers or {}) | {records.EVENT_ORDER: order.encode()})
    if event.within is None:
        return record
    message = replace(event.message, id=event.id, rows=[event.within[1]])
    if _is_backfill(message):
        message.rows, message.existing = [], message.rows
    return replace(record, value=msgspec.json.encode(message))


def _is_backfill(message: RowMessage) -> bool:
    return message.existing is not None


def _start_lane(record: Record, message: RowMessage) -> str:
    """Choose the lane for an event's starts. One that was moved to the Router starts where it would have.

    A redriven event has lost its origin, so it goes by whether it is a batch.
    """
    origin = record.lane
    if origin == topics.ROWS_ROUTER:
        origin = (record.headers or {}).get(records.ORIGIN_TOPIC, b"").decode(errors="replace")
    if origin.endswith(topics.ROWS):
        return topics.MAIN
    return topics.BATCH if origin.endswith(topics.ROWS_BATCH) or message.rows is not None else topics.MAIN
