"""A database that encrypts the fields which hold payloads or error text. `_FIELDS` lists them all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from headrace.encryption.ciphers import Encrypter
from headrace.encryption.keyring import Keyring
from headrace.model.encrypted import AWAITS_KEY, HIDDEN, MARK, as_text, from_text, is_encrypted
from headrace.model.payloads import NULL
from headrace.store.database import Database, Document, Filter, Inserted, Update
from headrace.store.schema import (
    CLOSINGS,
    DATES,
    FLOW_WEBHOOKS,
    JOURNAL,
    LOCKS,
    MAIL,
    RUNS,
    SCHEDULES,
    SECRETS,
    STREAMS,
    VALUES,
    grouped,
)

# The parts of an error that stay readable. Runs are found by the code.
_ERROR_IDS = ("code", "type")

# What was read, and what to do with it once it is decrypted.
_Found = tuple[bytes, Callable[[bytes], None]]


class _Field(NamedTuple):
    # Both are given the document, and the field's name. Only `encrypt` may assume that the value is sound.
    encrypt: Callable[[Document, str, Encrypter], None]
    find: Callable[[Document, str], Iterator[_Found]]


class _Input(msgspec.Struct):
    """A value with its types, under the names that a start has for them. So a start's ciphertext can be a head's."""

    input: Raw = Raw(NULL)
    types: str = ""


_encode = msgspec.json.Encoder().encode
_decode_input = msgspec.json.Decoder(_Input).decode


def _encrypt_bytes(document: Document, name: str, encrypt: Encrypter) -> None:
    if document[name].find(MARK) < 0:
        document[name] = encrypt(document[name])


def _find_bytes(document: Document, name: str) -> Iterator[_Found]:
    if is_encrypted(document[name]):
        yield document[name], lambda plain: document.update({name: plain})


def _encrypt_input(document: Document, name: str, encrypt: Encrypter) -> None:
    if document[name].find(MARK) < 0:
        document[name] = encrypt(_encode(_Input(Raw(document[name]), document.pop("types", ""))))


def _find_input(document: Document, name: str) -> Iterator[_Found]:
    def restore(plain: bytes) -> None:
        value = _decode_input(plain)
        document[name], document["types"] = bytes(value.input), value.types

    if is_encrypted(document[name]):
        yield document[name], restore


def _encrypt_plan(document: Document, name: str, encrypt: Encrypter) -> None:
    document[name] = dict(document[name])
    _encrypt_input(document[name], "input", encrypt)


def _find_plan(document: Document, name: str) -> Iterator[_Found]:
    if isinstance(plan := document[name], dict) and "input" in plan:
        yield from _find_input(plan, "input")


def _encrypt_progress(document: Document, name: str, encrypt: Encrypter) -> None:
    if "progress" in document[name]:
        document[name] = dict(document[name])
        _encrypt_bytes(document[name], "progress", encrypt)


def _find_progress(document: Document, name: str) -> Iterator[_Found]:
    if isinstance(ongoing := document[name], dict) and "progress" in ongoing:
        yield from _find_bytes(ongoing, "progress")


def _encrypt_error(document: Document, name: str, encrypt: Encrypter) -> None:
    error = document[name]
    ids = {field: error[field] for field in _ERROR_IDS if field in error}
    document[name] = {**ids, "message": HIDDEN, "encrypted": encrypt(_encode(error))}


def _find_error(document: Document, name: str) -> Iterator[_Found]:
    if isinstance(error := document[name], dict) and is_encrypted(error.get("encrypted")):
        yield error["encrypted"], lambda plain: document.update({name: msgspec.json.decode(plain)})


def _encrypt_holders(document: Document, name: str, encrypt: Encrypter) -> None:
    document[name] = list(map(dict, document[name]))
    for holder in document[name]:
        _encrypt_text(holder, "value", encrypt)


def _find_holders(document: Document, name: str) -> Iterator[_Found]:
    for holder in document[name] if isinstance(document[name], list) else ():
        if isinstance(holder, dict):
            yield from _find_text(holder, "value")


def _encrypt_why_parked(document: Document, name: str, encrypt: Encrypter) -> None:
    """Only this reason to wait can quote an error. One that asks for a key must be readable without it."""
    if document.get("waiting_for") != AWAITS_KEY:
        _encrypt_text(document, "waiting_for", encrypt)


def _find_why_parked(document: Document, name: str) -> Iterator[_Found]:
    return _find_text(document, "waiting_for")


def _encrypt_text(document: Document, name: str, encrypt: Encrypter) -> None:
    if document.get(name) and from_text(document[name]) is None:
        document[name] = as_text(encrypt(document[name].encode()))


def _find_text(document: Document, name: str) -> Iterator[_Found]:
    if (data := from_text(document.get(name))) is not None:
        yield data, lambda plain: document.update({name: plain.decode()})


_BYTES = _Field(_encrypt_bytes, _find_bytes)
_FIELDS: dict[str, dict[str, _Field]] = {
    RUNS: {
        "input": _Field(_encrypt_input, _find_input),
        "error": _Field(_encrypt_error, _find_error),
        "ongoing": _Field(_encrypt_progress, _find_progress),
        "parked": _Field(_encrypt_why_parked, _find_why_parked),
    },
    JOURNAL: {"entries": _BYTES},
    STREAMS: {"chunks": _BYTES, "checkpoints": _BYTES},
    MAIL: {"letter": _BYTES, "answer": _BYTES},
    VALUES: {"data": _BYTES},
    SECRETS: {"value": _BYTES},
    DATES: {"input": _BYTES},
    CLOSINGS: {"heads": _BYTES},
    FLOW_WEBHOOKS: {"token": _BYTES},
    SCHEDULES: {"plan": _Field(_encrypt_plan, _find_plan)},
    LOCKS: {"holders": _Field(_encrypt_holders, _find_holders)},
}


class EncryptingDatabase:
    """Stands for a `Database`. Every id in these collections begins with its workspace, which chooses the key."""

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring

    def __getattr__(self, name: str) -> Any:
        return self.__dict__.setdefault(name, getattr(self._database, name))

    async def insert(self, collection: str, documents: Sequence[Document], *, ordered: bool = False) -> Inserted:
        if fields := _FIELDS.get(collection):
            scopes = [document["_id"].partition("/")[0] for document in documents]
            documents = await self._encrypted(fields, documents, scopes)
        return await self._database.insert(collection, documents, ordered=ordered)

    async def update(self, collection: str, updates: Sequence[Update]) -> int:
        fields = _FIELDS.get(collection, {})
        if any(_sets_any(update, fields) for update in updates):
            parts = [
                part for each in updates for part in (_by_scope(each) if _sets_any(each, fields) else [("", each)])
            ]
            values = [update.change.get("$set", {}) for _, update in parts]
            encrypted = await self._encrypted(fields, values, [scope for scope, _ in parts])
            updates = [
                update._replace(change={**update.change, "$set": new}) if new else update
                for (_, update), new in zip(parts, encrypted, strict=True)
            ]
        return await self._database.update(collection, updates)

    async def find(self, collection: str, where: Filter, **options: Any) -> list[Document]:
        documents = await self._database.find(collection, where, **options)
        found = [
            each
            for name, field in _FIELDS.get(collection, {}).items()
            for document in documents
            if name in document
            for each in field.find(document, name)
        ]
        if found:
            for (_, restore), plain in zip(
                found, await self._keyring.decrypt([data for data, _ in found]), strict=True
            ):
                if plain is not None:
                    restore(plain)
        return documents

    async def _encrypted(
        self, fields: Mapping[str, _Field], documents: Sequence[Document], scopes: Sequence[str]
    ) -> list[Document]:
        """Copies, since a caller may send the same documents again."""
        copies = list(map(dict, documents))
        work = [
            (field.encrypt, copy, name, scope)
            for name, field in fields.items()
            for copy, scope in zip(copies, scopes, strict=True)
            if name in copy
        ]
        if work:
            encrypters = await self._keyring.encrypters({each[3] for each in work})
            for encrypt, copy, name, scope in work:
                encrypt(copy, name, encrypters[scope])
        return copies


def _sets_any(update: Update, fields: Mapping[str, _Field]) -> bool:
    return not fields.keys().isdisjoint(update.change.get("$set", ()))


def _by_scope(update: Update) -> list[tuple[str, Update]]:
    """Runs of several workspaces may share an update, but not a key."""
    if isinstance(ids := update.where["_id"], str):
        return [(ids.partition("/")[0], update)]
    groups = grouped((each.partition("/")[0], each) for each in ids["$in"])
    return [(scope, update._replace(where={**update.where, "_id": {"$in": its}})) for scope, its in groups.items()]
