"""Sending and reading values that are too large for a message."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from headrace.model.errors import BadInput, Code, Unavailable
from headrace.model.large_values import Reference, missing, reference_of, restored, set_apart
from headrace.model.messages import Message, RowMessage, Signal, Start, Update, encode_message
from headrace.model.payloads import MAX_BYTES, check_limits, with_types
from headrace.model.records import Outgoing, Position, SendFailure
from headrace.model.runs import scoped
from headrace.store.large_values import LargeValues


class Apart(NamedTuple):
    workspace: str
    run_id: str
    reference: Reference
    json: Raw

    @property
    def key(self) -> str:
        return scoped(self.workspace, self.run_id)


class LargeOutgoing(Outgoing, kw_only=True):
    """A record that names a value, which must be stored before the record is sent."""

    apart: Apart


def encode_apart(message: Message | RowMessage, refusal: BadInput) -> tuple[bytes, Apart]:
    """Encode a message that was refused, if only its value's size stood in the way. Otherwise raise the refusal."""
    if refusal.code != Code.LIMIT_EXCEEDED or not isinstance(message, Start | Signal | Update) or not message.run_id:
        raise refusal
    field = "input" if isinstance(message, Start) else "payload"
    if len(json := getattr(message, field)) < MAX_BYTES // 2:
        raise refusal
    check_limits(bytes(json), f"the {field}", large=True)
    reference, (text, types) = set_apart(json, message.types)
    value = encode_message(replace(message, **{field: Raw(text), "types": types}))
    return value, Apart(message.workspace, message.run_id, reference, json)


async def withdraw_unsent(
    values: LargeValues, records: Sequence[Outgoing], outcomes: Sequence[Position | SendFailure], sender: str
) -> None:
    """Remove the values of the records that Kafka has refused. One that timed out may yet arrive."""
    for record, outcome in zip(records, outcomes, strict=True):
        is_refused = isinstance(outcome, SendFailure) and (outcome.refused or outcome.too_large)
        if is_refused and isinstance(record, LargeOutgoing):
            with suppress(Unavailable):
                await values.withdraw(record.apart.key, record.apart.reference, sender)


async def read_value(values: LargeValues, key: str, json: bytes | Raw, types: str, what: str) -> bytes:
    """A stored value with its types, loaded if it is large. Raises BadInput if it is gone."""
    if (reference := reference_of(types)) is None:
        return with_types(json, types)
    if (data := await values.get(key, reference)) is None:
        raise missing(what)
    return with_types(*restored(json, types, {reference: data}))
