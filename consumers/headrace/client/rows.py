"""Reporting row changes, which workers match against `OnRow` and `OnRowDate` triggers."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import msgspec
from msgspec import Raw

from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection, new_id
from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.model.field_types import field_types
from headrace.model.messages import DEFAULT_WORKSPACE, RowEvent, RowMessage, decode_row
from headrace.model.records import EVENT_ORDER, Outgoing
from headrace.model.topics import ROWS, ROWS_BATCH
from headrace.sdk.steps import chain_of, current_chain

# Well under the size limit, which leaves room for any envelope and spreads an import over the partitions.
_MESSAGE_BYTES = 500_000
_MESSAGE_ROWS = 500
_SEND_AT_ONCE = 16
_ORDER = count(time.time_ns())
_ROW_FIELDS = ("row_id", "event", "row", "before")


class AsyncRows:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def changed(
        self,
        worksheet: str,
        row_id: str | int,
        event: RowEvent,
        row: Any = None,
        *,
        before: Any = None,
        workspace: str = DEFAULT_WORKSPACE,
        id: str | None = None,
        cause: Sequence[str] | None = None,
    ) -> None:
        """Report one row change, and return once Kafka has it.

        Repeating an `id` starts nothing twice. In a step, `cause` defaults to the step's.
        """
        message = RowMessage(
            workspace=workspace,
            worksheet=worksheet,
            id=new_id() if id is None else id,
            cause=_chain(cause),
            row_id=_row_id(row_id),
            event=event,
            row=Raw(payloads.encode(row, "`row`")),
            before=Raw(payloads.encode(before, "`before`")),
        )
        message.field_types = field_types(row, before, len(message.row) + len(message.before))
        await self._connection.send([self._outgoing(ROWS, str(row_id), message)])

    async def changed_many(
        self,
        worksheet: str,
        rows: Iterable[Mapping[str, Any]],
        *,
        workspace: str = DEFAULT_WORKSPACE,
        id: str | None = None,
        cause: Sequence[str] | None = None,
    ) -> int:
        """Report many row changes, and return how many were sent.

        Each of `rows` has `row_id`, `event`, and optionally `row` and `before`. A bad row raises BadInput. Rows of an
        iterator that came before it may have been sent; with an `id`, sending the same rows again starts nothing twice.
        """
        batch_id, chain, sent = payloads.check_name(new_id() if id is None else id, "`id`"), _chain(cause), 0

        def outgoing() -> Iterator[Outgoing]:
            nonlocal sent
            for part in _parts(rows):
                part_id = _part_id(batch_id, sent)
                message = RowMessage(workspace=workspace, worksheet=worksheet, id=part_id, cause=chain, rows=part)
                yield self._outgoing(ROWS_BATCH, decode_row(part[0]).row_id, message)
                sent += len(part)

        records = iter(list(outgoing())) if isinstance(rows, Sequence) else outgoing()
        while chunk := list(islice(records, _SEND_AT_ONCE)):
            await self._connection.send(chunk)
        return sent

    def _outgoing(self, lane: str, row_id: str, message: RowMessage) -> Outgoing:
        """Kafka's timestamps are too coarse to order a row's changes on different partitions."""
        record = self._connection.outgoing(lane, f"{message.workspace}/{message.worksheet}/{row_id}", message)
        record.headers = (record.headers or {}) | {EVENT_ORDER: b"%016x" % next(_ORDER)}
        return record


class Rows(Blocking):
    __slots__ = ()
    _wrapped: AsyncRows

    changed = blocking(AsyncRows.changed)

    def changed_many(
        self,
        worksheet: str,
        rows: Iterable[Mapping[str, Any]],
        *,
        workspace: str = DEFAULT_WORKSPACE,
        id: str | None = None,
        cause: Sequence[str] | None = None,
    ) -> int:
        """Report many row changes, and return how many were sent.

        Each of `rows` has `row_id`, `event`, and optionally `row` and `before`.
        """
        # The iterator is read on the caller's thread, because one that blocks would stall every caller's event loop.
        sending = self._wrapped.changed_many(worksheet, list(rows), workspace=workspace, id=id, cause=cause)
        return self._runner.call(sending)


def _chain(cause: Sequence[str] | None) -> tuple[str, ...]:
    if cause is None:
        return current_chain()
    if isinstance(cause, str) or not all(isinstance(name, str) for name in cause):
        raise BadInput(Code.INVALID_MESSAGE, "`cause` must be a list of workflow names")
    return chain_of(cause)


def _row_id(row_id: object) -> str:
    return payloads.check_name(str(row_id) if type(row_id) is int else row_id, "`row_id`")


def _part_id(batch_id: str, first_row: int) -> str:
    """Derive an id for each message of a batch, so that a row which changes twice in it fires twice."""
    return hashlib.blake2b(f"{batch_id}/{first_row}".encode(), digest_size=16).hexdigest() if first_row else batch_id


def _parts(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Raw]]:
    part: list[Raw] = []
    size = 0
    for index, row in enumerate(rows):
        try:
            data = _encode_row(row)
        except BadInput as error:
            raise BadInput(error.code, f"rows[{index}]: {error.message}") from None
        if part and (len(part) == _MESSAGE_ROWS or size + len(data) > _MESSAGE_BYTES):
            yield part
            part, size = [], 0
        part.append(data)
        size += len(data)
    if part:
        yield part


def _encode_row(row: Mapping[str, Any]) -> Raw:
    if not isinstance(row, Mapping) or not all(name in _ROW_FIELDS for name in row):
        raise BadInput(Code.INVALID_MESSAGE, "a change is a mapping of `row_id`, `event`, `row` and `before`")
    fields = {name: Raw(payloads.encode(value, f"`{name}`")) for name, value in row.items()}
    if bytes(types := field_types(row.get("row"), row.get("before"), sum(map(len, fields.values())))) != payloads.NULL:
        fields["field_types"] = types
    data = msgspec.json.encode({**fields, "row_id": _row_id(row.get("row_id"))})
    payloads.check_limits(data, "the change", envelope=1)
    decode_row(Raw(data))
    return Raw(data)
