"""Listing dead letters, and sending them back."""

import hashlib
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec

from headrace.client.connection import Connection
from headrace.client.description import as_datetime
from headrace.client.results import BulkResult, Counted, Page, Progress, Refusal, check_limit, no_progress
from headrace.client.retry import retry_all
from headrace.engine.rules.admission import Policy
from headrace.model import records, topics
from headrace.model.controls import DEFAULTS, ERASURES, Control
from headrace.model.encrypted import HIDDEN, NO_KEY, is_encrypted
from headrace.model.errors import BadInput, Code, Refused
from headrace.model.messages import Cancel, Signal, Update, decode_message, origin_time, workspace_of
from headrace.model.records import Outgoing, Record, SendFailure
from headrace.model.runs import Head, scoped
from headrace.model.topics import DEAD_LETTER
from headrace.operations.topic_search import below, search, to_place
from headrace.store.listing import Listing
from headrace.store.redrives import Redrives

# What the Python client sends beside a value may hold a secret that the value's JSON masks. It is the last field.
_TYPES = re.compile(rb',"types":"eJ[A-Za-z0-9+/=]*"(?=}$)')
_PREVIEW_BYTES = 2000
_AT_ONCE = 500
_BYTES_AT_ONCE = 8_000_000
_ABOUT_A_RUN = (Code.MAX_DELIVERIES_EXCEEDED, Code.STORE_REFUSED)
_DROPPED = (
    records.ATTEMPT,
    records.ERROR_CODE,
    records.ERROR_MESSAGE,
    records.ORIGIN_TOPIC,
    records.ORIGIN_PARTITION,
    records.ORIGIN_OFFSET,
    records.ORIGIN_TIMESTAMP,
    records.WORKSPACE,
    records.RUN_ID,
)


@dataclass(frozen=True)
class DeadLetter:
    # `<partition>-<offset>` on the dead-letter topic.
    id: str
    at: datetime | None
    code: str | None
    message: str | None
    origin_topic: str | None
    origin_partition: int | None
    origin_offset: int | None
    workspace: str | None
    run_id: str | None
    workflow: str | None
    key: str | None
    # The first 2,000 bytes, as text; None for a tombstone.
    value: str | None
    size: int
    # The letter holds only a part of the original.
    truncated: bool
    redriven: datetime | None


class DeadLetterOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._marks = Redrives(connection.store.database)

    async def redrive(self, id: str, *, again: bool = False) -> BulkResult:
        """Send one dead letter back, or raise Refused. One that has been redriven is skipped, unless `again`."""
        place = re.fullmatch(r"([0-9]{1,7})-([0-9]{1,18})", id)
        if place is None:
            raise BadInput(Code.INVALID_INPUT, "a dead letter's id is its partition and offset, such as 3-17")
        letter = await self._connection.kafka.fetch(DEAD_LETTER, int(place[1]), int(place[2]))
        if letter is None or (await self._erased())(letter):
            raise Refused(f"There is no dead letter {id}")
        result = BulkResult()
        await self._redrive([letter], again, result)
        if result.refusals:
            raise Refused(f"The dead letter {id} cannot be redriven: {result.refusals[0].reason}")
        return result

    async def count(self, *, code: str | None = None, workspace: str | None = None, again: bool = False) -> Counted:
        """Count the letters that `redrive_all` would try. It reads the whole topic."""
        count, logs = 0, await self._connection.kafka.offsets(DEAD_LETTER)
        async for letters in self._matching(code, workspace, logs):
            count += len(letters) if again else (await self._marks.times(letters)).count(None)
        return Counted(count, to_place({index: log.stop for index, log in logs.items()} or {0: 0}))

    async def redrive_all(
        self,
        *,
        code: str | None = None,
        workspace: str | None = None,
        again: bool = False,
        bound: str | None = None,
        progress: Progress = no_progress,
    ) -> BulkResult:
        """Send back the matching letters that exist when it begins, or that existed when `bound` was counted.

        One that fails again becomes a new letter.
        """
        result, logs = BulkResult(), await self._connection.kafka.offsets(DEAD_LETTER)
        if bound is not None:
            logs = below(logs, bound, "`bound` is not one that a count of dead letters gave")
        async for letters in self._matching(code, workspace, logs):
            progress(await self._redrive(letters, again, result))
        return result

    async def _matching(
        self, code: str | None, workspace: str | None, logs: Mapping[int, range]
    ) -> AsyncIterator[Sequence[Record]]:
        letters, size, is_erased = [], 0, await self._erased()
        async for letter in self._connection.kafka.records(DEAD_LETTER, logs):
            if _matches(letter, code, workspace) and not is_erased(letter):
                letters.append(letter)
                size += len(letter.value or b"")
            if len(letters) == _AT_ONCE or size > _BYTES_AT_ONCE:
                yield letters
                letters, size = [], 0
        if letters:
            yield letters

    async def _erased(self) -> Callable[[Record], bool]:
        """Kafka cannot delete an erased workspace's letters, so they are treated as if they were gone."""
        policy = Policy(Control(DEFAULTS))
        policy.update(await self._connection.store.controls.of_kind(ERASURES))
        return lambda letter: (
            bool(policy.erasures)
            and policy.is_erased(
                workspace_of(letter.value, letter.headers), origin_time(letter.headers) or letter.timestamp_ms
            )
        )

    async def _redrive(self, letters: Sequence[Record], again: bool, result: BulkResult) -> int:
        """Redrive these letters, and return how many it tried.

        They are marked as redriven last. After a crash before that they are sent again, which their ids make harmless.
        """
        connection = self._connection
        await connection.store.database.sync_clock()
        times = await self._marks.times(letters)
        tried = {_id(letter): letter for letter, at in zip(letters, times, strict=True) if again or at is None}
        result.skipped += len(letters) - len(tried)
        runs = {id: key for id, letter in tried.items() if (key := _run_key(letter))}
        heads = {head.key: head for head in await Listing(connection.store.database).heads(set(runs.values()))}
        lanes = await self._lanes([*tried.values()])
        plans = {id: _plan(letter, heads.get(runs.get(id, "")), lanes) for id, letter in tried.items()}
        refused = {id: plan for id, plan in plans.items() if isinstance(plan, str)}

        retried = {plan.key: plan for plan in plans.values() if isinstance(plan, Head)}
        reasons = await retry_all(connection.store, [*retried.values()]) if retried else {}
        refused |= {id: f"its run cannot be retried: {reasons[key]}" for id, key in runs.items() if key in reasons}
        sent = {id: plan for id, plan in plans.items() if isinstance(plan, Outgoing)}
        outcomes = await connection.offer([*sent.values()])
        failures = {id: each for id, each in zip(sent, outcomes, strict=True) if isinstance(each, SendFailure)}
        refused |= {id: f"Kafka refuses it as too large: {f.reason}" for id, f in failures.items() if f.too_large}

        if done := [letter for id, letter in tried.items() if id not in refused and id not in failures]:
            await self._marks.mark(done)
        connection.check([each for each in failures.values() if not each.too_large], len(sent))
        result.done += len(done)
        for id, reason in refused.items():
            result.refuse(Refusal(id, reason, _workspace(tried[id])))
        return len(tried)

    async def _lanes(self, letters: Sequence[Record]) -> dict[str | None, str]:
        """The lanes that a letter may go back to, by topic."""
        prefix = self._connection.settings.kafka.topic_prefix
        lanes: dict[str | None, str] = {topics.kafka_topic(lane, prefix): lane for lane in topics.LANES}
        if any(_text(letter, records.ORIGIN_TOPIC) not in (None, *lanes) for letter in letters):
            return {topics.kafka_topic(lane, prefix): lane for lane in await self._connection.kafka.lanes()}
        return lanes

    async def list(
        self, *, code: str | None = None, workspace: str | None = None, limit: int = 50, cursor: str | None = None
    ) -> Page[DeadLetter]:
        """List a page of dead letters, newest first. A filter reads back until the page is full, or for 10 s."""
        check_limit(limit)
        is_erased = await self._erased()

        def is_wanted(letter: Record) -> bool:
            return _matches(letter, code, workspace) and not is_erased(letter)

        letters: Sequence[Record] = ()
        if is_whole := code is None and workspace is None:
            letters, following = await self._connection.kafka.scan(DEAD_LETTER, limit=limit, cursor=cursor)
        if not is_whole or any(map(is_erased, letters)):
            letters, following = await search(self._connection, DEAD_LETTER, is_wanted, limit, cursor)
        times = await self._marks.times(letters)
        return Page([_describe(letter, at) for letter, at in zip(letters, times, strict=True)], following)


def _plan(letter: Record, head: Head | None, lanes: dict[str | None, str]) -> Outgoing | Head | str:
    """The record to send, the run to retry, or the reason to do neither."""
    mail, origin = _mail(letter), _text(letter, records.ORIGIN_TOPIC)
    if head is not None and head.deleted:
        return "its run has been deleted"
    if records.ENCRYPTED in (letter.headers or {}):
        return NO_KEY
    if head is not None and mail is None:
        return head
    if (size := _text(letter, records.TRUNCATED_FROM)) is not None:
        return f"it holds only a part of the original's {size} bytes; send the original again"
    if origin is None:
        return f"it has no {records.ORIGIN_TOPIC} header, so there is no topic to send it back to"
    if origin not in lanes:
        return f"it came from {origin}, which is not a topic that this fleet reads"
    if head is not None and head.status.finished:
        return f"its run is {head.status}, and takes no mail"
    value = letter.value
    if mail is not None and _text(letter, records.ERROR_CODE) != Code.STORE_REFUSED:
        # The inbox remembers the old id. The new one follows from it, so that copies of a letter still arrive once.
        mail.id = "redrive-" + hashlib.blake2b(str(mail.id).encode(), digest_size=16).hexdigest()
        value = msgspec.json.encode(mail)
    headers = {name: text for name, text in (letter.headers or {}).items() if name not in _DROPPED}
    return Outgoing(lanes[origin], letter.key, value, headers or None, _number(letter, records.ORIGIN_TIMESTAMP))


def _mail(letter: Record) -> Signal | Update | Cancel | None:
    """The message, if the letter is mail that came out of an inbox rather than off a topic."""
    if _text(letter, records.ORIGIN_OFFSET) is None:
        with suppress(BadInput):
            if isinstance(message := decode_message(letter.value), Signal | Update | Cancel):
                return message
    return None


def _run_key(letter: Record) -> str | None:
    workspace, run_id = _text(letter, records.WORKSPACE), _text(letter, records.RUN_ID)
    from_topic = _text(letter, records.ORIGIN_OFFSET) is not None
    if workspace is None or run_id is None or (from_topic and _text(letter, records.ERROR_CODE) not in _ABOUT_A_RUN):
        return None
    return scoped(workspace, run_id)


def _matches(letter: Record, code: str | None, workspace: str | None) -> bool:
    return (code is None or code.strip().upper() == (_text(letter, records.ERROR_CODE) or "").upper()) and (
        workspace is None or workspace == _workspace(letter)
    )


class _Addressed(msgspec.Struct):
    workspace: str | None = None


def _workspace(letter: Record) -> str | None:
    if named := _text(letter, records.WORKSPACE) or _text(letter, records.ENCRYPTED):
        return named
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(letter.value or b"", type=_Addressed).workspace
    return None


def _describe(letter: Record, redriven: int | None) -> DeadLetter:
    headers = letter.headers or {}
    return DeadLetter(
        id=_id(letter),
        at=as_datetime(max(letter.timestamp_ms, 0)),
        code=_text(letter, records.ERROR_CODE),
        message=HIDDEN if is_encrypted(headers.get(records.ERROR_MESSAGE)) else _text(letter, records.ERROR_MESSAGE),
        origin_topic=_text(letter, records.ORIGIN_TOPIC),
        origin_partition=_number(letter, records.ORIGIN_PARTITION),
        origin_offset=_number(letter, records.ORIGIN_OFFSET),
        workspace=_workspace(letter),
        run_id=_text(letter, records.RUN_ID),
        workflow=_text(letter, records.WORKFLOW),
        key=_preview(letter.key),
        value=HIDDEN if records.ENCRYPTED in headers else _preview(letter.value and _TYPES.sub(b"", letter.value)),
        size=len(letter.value or b""),
        truncated=_text(letter, records.TRUNCATED_FROM) is not None,
        redriven=as_datetime(redriven),
    )


def _id(letter: Record) -> str:
    return f"{letter.partition}-{letter.offset}"


def _preview(data: bytes | None) -> str | None:
    return None if data is None else data[:_PREVIEW_BYTES].decode(errors="backslashreplace")


def _text(letter: Record, header: str) -> str | None:
    return _preview((letter.headers or {}).get(header))


def _number(letter: Record, header: str) -> int | None:
    text = _text(letter, header) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
