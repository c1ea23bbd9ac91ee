"""Writing dead letters, and sending what must not be lost."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from headrace.broker.ports import Broker
from headrace.engine.rules.admission import Policy
from headrace.fleet.runtime.metrics import Metrics
from headrace.model import records
from headrace.model.encrypted import NO_KEY
from headrace.model.errors import Code
from headrace.model.letters import Letter
from headrace.model.logs import log
from headrace.model.messages import Cancel, Message, Signal, Start, Update, message_id, origin_time, workspace_of
from headrace.model.records import Headers, Outgoing, Record, SendFailure
from headrace.model.runs import Failure, Head, unscoped
from headrace.model.tags import from_stored
from headrace.model.topics import CONTROL, DEAD_LETTER, MAIN, kafka_topic
from headrace.plumbing.log_limiter import LogLimiter

# Handlers make up codes of their own, perhaps from their input.
_MOST_CODE_LABELS = 200
_LOG_AGAIN_SECONDS = 60
_NO_KEY = Failure(Code.KEY_MISSING.value, f"The worker cannot read the message: {NO_KEY}")


class DeadLetters:
    def __init__(self, broker: Broker, metrics: Metrics, topic_prefix: str, policy: Policy) -> None:
        self._policy = policy
        self._dropped_log = LogLimiter(_LOG_AGAIN_SECONDS)
        self._broker = broker
        self._metrics = metrics
        self._topic_prefix = topic_prefix
        self._code_labels: set[str] = set(Code)

    def of_record(self, record: Record, why: Failure, more: Headers | None = None) -> Outgoing:
        """The original bytes and headers, with the cause and the origin."""
        if record.headers and records.ENCRYPTED in record.headers:
            why = _NO_KEY
        origin = {
            records.ORIGIN_PARTITION: record.partition,
            records.ORIGIN_OFFSET: record.offset,
            records.ORIGIN_TIMESTAMP: record.timestamp_ms,
            records.MESSAGE_ID: message_id(record),
        }
        headers = (record.headers or {}) | {name: str(value).encode() for name, value in origin.items()}
        return Outgoing(DEAD_LETTER, record.key, record.value, headers | self._cause(record.lane, why) | (more or {}))

    def of_run(self, head: Head, why: Failure) -> Outgoing:
        """The run's start. Redriving it retries the run."""
        start = Start(workspace=head.workspace, workflow=head.workflow, run_id=head.run_id, input=Raw(head.input))
        start.types, start.tags = head.types, from_stored(head.tags) or None
        start.origin, start.origin_step = head.origin, head.origin_step
        start.copy_id, start.copy_pages = head.copy_id, head.copy_pages
        letter = self._rebuilt(start, MAIN, head.workspace, head.run_id, why)
        letter.headers = (letter.headers or {}) | {records.ATTEMPT: str(head.attempt).encode()}
        return letter

    def of_letter(self, key: str, letter: Letter, why: Failure) -> Outgoing:
        workspace, run_id = unscoped(key)
        message: Message = Cancel(workspace=workspace, run_id=run_id, force=letter.force, id=letter.id)
        if letter.is_message:
            kind = Signal if letter.kind == "signal" else Update
            message = kind(
                workspace=workspace,
                run_id=run_id,
                name=letter.name,
                payload=letter.payload,
                id=letter.id,
                types=letter.types,
            )
        return self._rebuilt(message, CONTROL, workspace, run_id, why)

    def drops(self, workspace: str | None, time_ms: int) -> bool:
        """Whether a message of that date belongs to an erased workspace. It is then counted, and gets no letter."""
        if not self._policy.is_erased(workspace, time_ms):
            return False
        self._metrics.erased.inc()
        if self._dropped_log.allows(workspace, time_ms / 1000):
            log.warning("message.dropped", workspace=workspace, why="its workspace is closed, or was erased after it")
        return True

    async def write(self, letters: Sequence[Outgoing]) -> None:
        """Returns once Kafka has all of them, however long that takes."""
        if self._policy.erasures:
            letters = [e for e in letters if not self.drops(workspace_of(e.value, e.headers), origin_time(e.headers))]
        for letter, failure in await send_surely(self._broker, letters):
            await self._write_shortened(letter, failure)
        for letter in letters:
            headers = {name: value.decode(errors="replace") for name, value in (letter.headers or {}).items()}
            self._metrics.dead_letters.labels(self._label(headers[records.ERROR_CODE])).inc()
            names = (
                records.ORIGIN_TOPIC,
                records.ORIGIN_PARTITION,
                records.ORIGIN_OFFSET,
                records.WORKSPACE,
                records.RUN_ID,
            )
            origin = {name[2:].replace("-", "_"): headers[name][:256] for name in names if name in headers}
            log.warning("dead_letter.written", code=headers[records.ERROR_CODE], **origin)

    def _label(self, code: str) -> str:
        if len(self._code_labels) < _MOST_CODE_LABELS:
            self._code_labels.add(code)
        return code if code in self._code_labels else "other"

    async def _write_shortened(self, letter: Outgoing, failure: SendFailure) -> None:
        """Its headers still say where the whole record lies."""
        value = letter.value or b""
        headers = {name: text[:1000] for name, text in (letter.headers or {}).items() if name in records.OWN_HEADERS}
        headers[records.TRUNCATED_FROM] = str(len(value)).encode()
        while await send_surely(
            self._broker, [Outgoing(DEAD_LETTER, None, value := value[: len(value) // 2], headers)]
        ):
            if not value:
                log.error("dead_letter.refused", reason=failure.reason, remedy="raise the topic's max.message.bytes")
                value = letter.value or b""
                await asyncio.sleep(5)

    def _rebuilt(self, message: Message, lane: str, workspace: str, run_id: str, why: Failure) -> Outgoing:
        headers = self._cause(lane, why) | {records.WORKSPACE: workspace.encode(), records.RUN_ID: run_id.encode()}
        return Outgoing(DEAD_LETTER, run_id.encode(), msgspec.json.encode(message), headers)

    def _cause(self, lane: str, why: Failure) -> Headers:
        return {
            records.ERROR_CODE: why.code.encode(),
            records.ERROR_MESSAGE: why.message.encode(),
            records.ORIGIN_TOPIC: kafka_topic(lane, self._topic_prefix).encode(),
        }


async def send_surely(broker: Broker, outgoing: Sequence[Outgoing]) -> list[tuple[Outgoing, SendFailure]]:
    """Repeat until Kafka has every record. Returns those that it will never take, because they are too large."""
    too_large = []
    while outgoing:
        outcomes = zip(outgoing, await broker.send(outgoing), strict=True)
        failed = [(record, outcome) for record, outcome in outcomes if isinstance(outcome, SendFailure)]
        too_large += [each for each in failed if each[1].too_large]
        outgoing = [record for record, outcome in failed if not outcome.too_large]
        if outgoing:
            log.warning("send.repeated", topic=outgoing[0].lane, records=len(outgoing), reason=failed[0][1].reason)
            await asyncio.sleep(1)
    return too_large
