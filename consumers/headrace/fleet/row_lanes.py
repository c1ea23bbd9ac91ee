"""The WorkSheet lanes: row changes become starts, and those of a flooding worksheet move aside."""

import asyncio
from collections.abc import Sequence

import msgspec
import structlog
from msgspec import Raw, Struct

from headrace.broker.ports import Source
from headrace.engine import matching
from headrace.engine.flood import Flood
from headrace.engine.functions import When
from headrace.engine.matching import Listener, RowIndex
from headrace.fleet.base import Base
from headrace.fleet.dead_letters import DeadLetters, send_surely
from headrace.fleet.sandbox import Sandbox
from headrace.model import records, topics
from headrace.model.durations import parse_rate
from headrace.model.errors import BadInput, Code
from headrace.model.messages import MAX_CAUSE_DEPTH, Row, RowMessage, Start, decode_rows, encode_message, message_id
from headrace.model.records import Outgoing, Record
from headrace.model.runs import Failure, failure
from headrace.sdk.steps import chain_of

log = structlog.get_logger()

FLOOD = "worksheet_flood"
_BATCH = 2000
# A record may hold thousands of rows, each with many triggers. Past either bound, what has gathered is sent.
_PENDING = 2000
_PENDING_BYTES = 8_000_000
_LOG_AGAIN_MS = 30_000


class _Event(Struct, gc=False):
    record: Record
    message: RowMessage
    id: str
    # For a row of a batch, its position and its JSON.
    within: tuple[int, Raw] | None = None


class _Match(Struct, gc=False):
    event: _Event
    row_id: str
    listener: Listener
    change: bytes


class _Pending:
    def __init__(self) -> None:
        self.matches: list[_Match] = []
        self.dead: list[Outgoing] = []
        self.size_bytes = 0
        # What is to be sent, and for which event and workflow.
        self.outgoing: list[tuple[Outgoing, _Event, str | None]] = []

    @property
    def full(self) -> bool:
        return len(self.matches) + len(self.dead) > _PENDING or self.size_bytes > _PENDING_BYTES


class RowLanes:
    def __init__(self, base: Base, dead_letters: DeadLetters, sandbox: Sandbox) -> None:
        self._base = base
        self._dead_letters = dead_letters
        self._sandbox = sandbox
        self.index = RowIndex(base.catalog)
        self._logged_at: dict[tuple[str, ...], int] = {}
        counter = base.metrics.counter
        self._rows = counter("row_events", "Row changes compared with triggers", "lane")
        self._fired = counter("row_matches", "Starts sent for row changes", "workflow")
        self._moved = counter("row_events_moved", "Row changes moved aside in a flood", "worksheet")
        self._stopped = counter("trigger_loops_stopped", "Matches that the loop guard stopped", "workflow", "reason")

    async def serve(self, source: Source, lane: str, busy: asyncio.Lock) -> None:
        """`busy` is held from reading a batch until it may be committed."""
        rate = None if lane == topics.ROWS_ROUTER else parse_rate(self._base.settings.worksheets.flood)
        flood = None if rate is None else Flood(rate)
        while True:
            batch = await source.read(_BATCH)
            async with busy:
                share = len(source.partitions) / source.partition_count if source.partition_count else 1.0
                await self._handle(batch, flood, share)
                source.done(batch)
            self._base.metrics.messages.labels(lane).inc(len(batch))
            # Reading a backlog never has to wait, and the other lanes share this loop.
            await asyncio.sleep(0)

    async def _handle(self, batch: Sequence[Record], flood: Flood | None, share: float) -> None:
        pending, watched, now, rows = _Pending(), self.index.worksheets, self._base.now(), 0
        for record in batch:
            try:
                message = decode_rows(record.value)
            except BadInput as error:
                pending.dead.append(self._dead_letters.of_record(record, failure(error.code, error.message)))
                continue
            count = 1 if message.rows is None else len(message.rows)
            at = record.timestamp_ms if record.timestamp_ms > 0 else now
            if (
                flood
                and message.worksheet in watched
                and flood.add(message.workspace, message.worksheet, at, count, share)
            ):
                self._move(pending, record, message, count)
                continue
            rows += count
            if message.rows is None:
                self._match(pending, record, message, message)
            else:
                for position, (data, row, repeat) in enumerate(matching.batch_rows(message.rows)):
                    self._match(pending, record, message, row, (position, data), repeat)
                    if pending.full:
                        pending = await self._flush(pending)
            if pending.full:
                pending = await self._flush(pending)
        await self._flush(pending)
        self._rows.labels(batch[0].lane).inc(rows)

    def _match(
        self,
        pending: _Pending,
        record: Record,
        message: RowMessage,
        row: Row | RowMessage | BadInput,
        within: tuple[int, Raw] | None = None,
        repeat: int = 0,
    ) -> None:
        try:
            if isinstance(row, BadInput):
                raise row
            listeners = self.index.candidates(message.worksheet, row)
        except BadInput as error:
            event = _event(record, message, within, repeat)
            return self._bury(pending, event, failure(error.code, error.message), None)
        if listeners and record.headers and (only := record.headers.get(records.WORKFLOW)):
            listeners = [each for each in listeners if each.workflow.encode() == only]
        if listeners:
            event, change = _event(record, message, within, repeat), matching.change_json(message, row)
            pending.matches += [_Match(event, row.row_id or "", each, change) for each in listeners]
            pending.size_bytes += len(change) * len(listeners)

    async def _flush(self, pending: _Pending) -> _Pending:
        asked = [each for each in pending.matches if each.listener.trigger.when is not None]
        calls = [When(each.listener.workflow, each.listener.position, each.change) for each in asked]
        verdicts = iter(await self._sandbox.run(calls))
        for match in pending.matches:
            verdict = True if match.listener.trigger.when is None else next(verdicts)
            if isinstance(verdict, Failure):
                self._bury(pending, match.event, verdict, match.listener.workflow)
            elif verdict:
                self._fire(pending, match)
        origins = {id(outgoing): (event, workflow) for outgoing, event, workflow in pending.outgoing}
        for outgoing, refusal in await send_surely(self._base, [each[0] for each in pending.outgoing]):
            event, workflow = origins[id(outgoing)]
            why = failure(Code.LIMIT_EXCEEDED, f"{outgoing.lane} refused it as too large: {refusal.reason}")
            self._bury(pending, event, why, workflow)
        await self._dead_letters.bury(pending.dead)
        return _Pending()

    def _fire(self, pending: _Pending, match: _Match) -> None:
        record, message, event_id = match.event.record, match.event.message, match.event.id
        workflow = match.listener.workflow
        chain = chain_of(message.cause)
        if (loop := matching.loop_of(match.listener, chain)) is not None:
            return self._stop_loop(pending, match, loop, chain)
        run_id = matching.triggered_run_id(workflow, message.workspace, message.worksheet, event_id, match.row_id)
        start = Start(
            workspace=message.workspace, workflow=workflow, run_id=run_id, input=Raw(match.change), cause=chain
        )
        try:
            value = encode_message(start)
        except BadInput as error:
            return self._bury(pending, match.event, failure(error.code, f"as a start, {error.message}"), workflow)
        trace = record.headers and record.headers.get(records.TRACEPARENT)
        headers = {records.TRACEPARENT: trace} if trace else None
        outgoing = Outgoing(_start_lane(record, message), run_id.encode(), value, headers, _timestamp(record))
        pending.outgoing.append((outgoing, match.event, workflow))
        self._fired.labels(workflow).inc()

    def _stop_loop(self, pending: _Pending, match: _Match, loop: matching.Loop, chain: Sequence[str]) -> None:
        """A write-back is routine and is only logged. A chain this deep is a fault, and leaves a dead letter."""
        message, workflow = match.event.message, match.listener.workflow
        self._stopped.labels(workflow, loop).inc()
        why = f"{workflow} is not triggered by its own chain; OnRow(allow_self=True) would let it be"
        if loop == "depth":
            why = f"{workflow} was not triggered: the depth limit is {MAX_CAUSE_DEPTH}, after {' > '.join(chain)}"
            self._bury(pending, match.event, failure(Code.LOOP_DETECTED, why), workflow)
        if self._is_news(loop, workflow):
            ids = {"workspace": message.workspace, "worksheet": message.worksheet, "row": match.row_id}
            report = log.warning if loop == "depth" else log.info
            report("trigger.loop_stopped", workflow=workflow, **ids, reason=loop, why=why)

    def _move(self, pending: _Pending, record: Record, message: RowMessage, count: int) -> None:
        headers = (record.headers or {}) | {
            records.MESSAGE_ID: message_id(record).encode(),
            records.ORIGIN_TOPIC: topics.kafka_topic(record.lane, self._base.settings.kafka.topic_prefix).encode(),
            records.REDIRECT_REASON: FLOOD.encode(),
        }
        outgoing = Outgoing(topics.ROWS_ROUTER, record.key, record.value, headers, _timestamp(record))
        pending.outgoing.append((outgoing, _Event(record, message, ""), None))
        self._moved.labels(message.worksheet).inc(count)
        if self._is_news(FLOOD, message.worksheet):
            limit = self._base.settings.worksheets.flood
            log.warning("worksheet.flooding", workspace=message.workspace, worksheet=message.worksheet, limit=limit)

    def _bury(self, pending: _Pending, event: _Event, why: Failure, workflow: str | None) -> None:
        """The letter of a batch's row holds that row alone, so that a redrive repeats no other."""
        record, message = event.record, event.message
        if event.within is not None:
            position, data = event.within
            alone = msgspec.json.encode(msgspec.structs.replace(message, id=event.id, rows=[data]))
            record = msgspec.structs.replace(record, value=alone)
            why = failure(why.code, f"rows[{position}]: {why.message}", why.type)
        headers = {records.WORKSPACE: message.workspace.encode()}
        if workflow is not None:
            headers[records.WORKFLOW] = workflow.encode()
        pending.dead.append(self._dead_letters.of_record(record, why, headers))

    def _is_news(self, *subject: str) -> bool:
        now = self._base.now()
        if news := now - self._logged_at.get(subject, -_LOG_AGAIN_MS) >= _LOG_AGAIN_MS:
            self._logged_at[subject] = now
        return news


def _event(record: Record, message: RowMessage, within: tuple[int, Raw] | None, repeat: int) -> _Event:
    return _Event(record, message, matching.repeated_event_id(message.id or message_id(record), repeat), within)


def _timestamp(record: Record) -> int | None:
    return record.timestamp_ms if record.timestamp_ms > 0 else None


def _start_lane(record: Record, message: RowMessage) -> str:
    """A moved event starts where it would have. A redrive to the Router has lost that, and goes by its form."""
    origin = record.lane
    if origin == topics.ROWS_ROUTER:
        origin = (record.headers or {}).get(records.ORIGIN_TOPIC, b"").decode(errors="replace")
    if origin.endswith(topics.ROWS):
        return topics.MAIN
    return topics.BATCH if origin.endswith(topics.ROWS_BATCH) or message.rows is not None else topics.MAIN
