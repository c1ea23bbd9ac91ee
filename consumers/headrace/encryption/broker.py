"""A broker that encrypts what it sends to Headrace's own topics, and decrypts what it reads from them.

A start or a piece of mail keeps its ids as readable JSON, followed by its other fields in encrypted form. So a worker
with no key can still store it. Any other value is encrypted whole, and comes back byte for byte.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, cast, get_args

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from headrace.broker.ports import Broker, ForwardingSource, Source
from headrace.encryption.ciphers import Encrypter
from headrace.encryption.keyring import Keyring
from headrace.model import records, topics
from headrace.model.encrypted import MARK
from headrace.model.messages import Message, workspace_of
from headrace.model.records import Outgoing, Position, Record, SendFailure
from headrace.model.runs import escape

if TYPE_CHECKING:
    from headrace.broker.kafka import KafkaBroker

_PAYLOADS = ("input", "payload", "types")
_READABLE = {"type", *(name for kind in get_args(Message) for name in kind.__struct_fields__)}.difference(_PAYLOADS)
_READABLE_HEADERS = records.OWN_HEADERS - {records.ERROR_MESSAGE}
_MESSAGE_LANES = (*topics.RUN_LANES, topics.CONTROL)
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class EncryptingBroker:
    """Stands for a `Broker`, or for a `KafkaBroker`."""

    def __init__(self, broker: Broker, keyring: Keyring) -> None:
        self._broker = cast("KafkaBroker", broker)
        self._keyring = keyring

    def __getattr__(self, name: str) -> Any:
        return getattr(self._broker, name)

    async def send(self, outgoing: Sequence[Outgoing], *, timeout_seconds: float = 30) -> list[Position | SendFailure]:
        parts = [(index, *each) for index, record in enumerate(outgoing) if (each := _parts(record))]
        if parts:
            scopes = {workspace: escape(workspace) for workspace in {each[1] for each in parts}}
            encrypters = await self._keyring.encrypters(scopes.values())
            outgoing = list(outgoing)
            for index, workspace, readable, rest in parts:
                outgoing[index] = _encrypted(outgoing[index], workspace, readable, rest, encrypters[scopes[workspace]])
        return await self._broker.send(outgoing, timeout_seconds=timeout_seconds)

    def subscribe(self, lane: str, **options: Any) -> Source:
        source = self._broker.subscribe(lane, **options)
        return source if topics.is_user_lane(lane) else _DecryptingSource(source, self._keyring)

    async def decrypted(self, found: Sequence[Record]) -> list[Record]:
        return await decrypt_records(self._keyring, [replace(each, headers=dict(each.headers or {})) for each in found])

    async def scan(self, lane: str, **options: Any) -> tuple[list[Record], str | None]:
        found, cursor = await self._broker.scan(lane, **options)
        return await self.decrypted(found), cursor

    async def fetch(self, lane: str, partition: int, offset: int) -> Record | None:
        record = await self._broker.fetch(lane, partition, offset)
        return record and (await self.decrypted([record]))[0]

    async def records(self, lane: str, within: Mapping[int, range] | None = None) -> AsyncIterator[Record]:
        async with aclosing(cast(Any, self._broker.records(lane, within))) as found:
            async for record in found:
                yield (await self.decrypted([record]))[0]


class _DecryptingSource(ForwardingSource):
    def __init__(self, source: Source, keyring: Keyring) -> None:
        super().__init__(source)
        self._keyring = keyring
        # They are kept here, so that an error in getting a key loses none.
        self._taken: list[Record] = []

    async def read(self, limit: int) -> list[Record]:
        self._taken = self._taken or await self._source.read(limit)
        batch, self._taken = await decrypt_records(self._keyring, self._taken), []
        return batch


async def decrypt_records(keyring: Keyring, batch: list[Record]) -> list[Record]:
    """Decrypt records in place. One that there is no key for stays as it is, with the header that says so."""
    marked = [(record, record.headers) for record in batch if record.headers and records.ENCRYPTED in record.headers]
    if not marked:
        return batch
    values = await keyring.decrypt([record.value or b"" for record, _ in marked])
    texts = [(headers, name) for _, headers in marked for name, text in headers.items() if text.startswith(MARK)]
    plain_texts = await keyring.decrypt([headers[name] for headers, name in texts]) if texts else []
    for (headers, name), plain in zip(texts, plain_texts, strict=True):
        headers[name] = headers[name] if plain is None else plain
    for (record, headers), value in zip(marked, values, strict=True):
        if value is not None or (record.value is None and not any(each.startswith(MARK) for each in headers.values())):
            record.value, workspace = value, headers.pop(records.ENCRYPTED)
            if workspace and record.lane == topics.DEAD_LETTER:
                headers.setdefault(records.WORKSPACE, workspace)
    return batch


def _parts(record: Outgoing) -> tuple[str, bytes, bytes | None] | None:
    """A record's workspace, what stays readable of its value and what does not. None if it is to be sent as it is."""
    if topics.is_user_lane(record.lane) or (record.headers and records.ENCRYPTED in record.headers):
        return None
    if record.lane in _MESSAGE_LANES and record.value:
        with suppress(ValueError, RecursionError):
            fields = _decode_fields(record.value)
            hidden = {name: fields.pop(name) for name in fields.keys() - _READABLE}
            if not hidden:
                return None
            if fields:
                readable = _encode(fields)
                return workspace_of(readable, None) or "", readable, _encode(hidden)
    return workspace_of(record.value, record.headers) or "", b"", record.value


def _encrypted(record: Outgoing, workspace: str, readable: bytes, rest: bytes | None, encrypt: Encrypter) -> Outgoing:
    """Others' headers, which a dead letter or a moved event carries, may hold anything."""
    headers = {records.ENCRYPTED: workspace.encode()}
    for name, text in record.headers.items() if record.headers else ():
        headers[name] = text if name in _READABLE_HEADERS else encrypt(text)
    return replace(record, value=None if rest is None else readable + encrypt(rest), headers=headers)
