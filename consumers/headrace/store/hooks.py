"""Open hooks, found by their tokens' digests, and the callbacks that are sent to them.

Both lie among their run's mail, so they are encrypted and removed with it, and other runs pay for no collection.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from headrace.model.encrypted import decrypted
from headrace.model.hooks import MAX_UNREAD, MAX_UNREAD_BYTES, StoredHook, digest_of, signal_name
from headrace.model.journal import OpenHook
from headrace.model.letters import Letter
from headrace.model.runs import STORED_FORMAT, Stamps
from headrace.store.database import Database, Document, Update
from headrace.store.inbox import CALLBACKS_TO_ENTITY, MESSAGES, aside_rank, mail_id
from headrace.store.schema import MAIL, RUN, check_format, under

# By then a callback has been read, unless nothing has told its run.
_TELL_AGAIN_MS = 1000
_encode = msgspec.json.Encoder().encode
_stored_hook = msgspec.json.Decoder(StoredHook).decode


class FoundHook(NamedTuple):
    key: str
    digest: str
    about: StoredHook


def hook_id(key: str, digest: str) -> str:
    return f"{key}/hooks/{digest}"


def assignee_key(scope: str, assignee: str) -> str:
    """What a form is listed by. It is a hash, since an assignee is often a person's address."""
    return f"{scope}/{hashlib.sha256(f'{scope}/{assignee}'.encode(errors='replace')).hexdigest()[:32]}"


def hook_document(key: str, entry: OpenHook) -> Document:
    digest, signal = digest_of(entry.token), signal_name(entry.call, entry.token)
    document: Document = {"_id": hook_id(key, digest), "v": STORED_FORMAT, RUN: key, "hook": digest}
    if (form := entry.form) is None:
        return document | {"answer": _encode(StoredHook(signal, entry.schema, entry.of_entity))}
    if form.assignee is not None:
        document["assignee"] = assignee_key(key.partition("/")[0], form.assignee)
    about = StoredHook(signal, form=form, token=entry.token, public_url=entry.public_url)
    return document | {"answer": _encode(about), "opened": f"{entry.at:015}/{digest}"}


def found_hook(document: Document) -> FoundHook:
    check_format(document)
    return FoundHook(document[RUN], document["hook"], _stored_hook(decrypted(document["answer"], "The hook")))


def callback_document(hook: FoundHook, letter: Letter, stamps: Stamps, now: int) -> Document:
    """It is `due`, so a worker tells the run of it even if its sender does nothing more."""
    data = _encode(letter)
    return {
        "_id": mail_id(hook.key, letter.dedupe_id),
        "v": STORED_FORMAT,
        RUN: hook.key,
        "order": stamps.next(now),
        "rank": CALLBACKS_TO_ENTITY if hook.about.of_entity else MESSAGES,
        "due": now + _TELL_AGAIN_MS,
        "letter": data,
        "bytes": len(data),
    }


class Hooks:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, digest: str) -> FoundHook | None:
        fields = ("v", RUN, "hook", "answer")
        found = await self._database.find(MAIL, {"hook": digest}, fields=fields, limit=1, index="hook")
        return found_hook(found[0]) if found else None

    async def digests(self, key: str) -> set[str]:
        found = await self._database.find(MAIL, {"_id": under(f"{key}/hooks")}, fields=("hook",))
        return {document["hook"] for document in found}

    async def close(self, hooks: Sequence[tuple[str, str]]) -> None:
        """Remove hooks, each given as its run's key and its digest.

        Their callbacks that were set aside go back in line, where the run refuses them.
        """
        await self._database.delete(MAIL, [{"_id": hook_id(*each)} for each in hooks])
        back = {"$set": {"rank": MESSAGES, "due": self._database.now_ms()}}
        updates = [
            Update({RUN: key, "rank": {"$gt": MESSAGES}, "_id": _letters(key, digest)}, back, index="unread")
            for key, digest in hooks
        ]
        await self._database.update(MAIL, updates)

    async def has_room(self, hook: FoundHook, letter: Letter) -> bool:
        """Whether the hook's unread callbacks are within their bounds, or this one is a repeat."""
        ranks = [CALLBACKS_TO_ENTITY] if hook.about.of_entity else [MESSAGES, aside_rank(hook.about.signal)]
        where = {RUN: hook.key, "rank": {"$in": ranks}, "_id": _letters(hook.key, hook.digest)}
        unread = await self._database.find(MAIL, where, fields=("bytes",), limit=MAX_UNREAD, index="unread")
        if len(unread) < MAX_UNREAD and sum(each.get("bytes", 0) for each in unread) < MAX_UNREAD_BYTES:
            return True
        return bool(await self._database.find(MAIL, {"_id": mail_id(hook.key, letter.dedupe_id)}, fields=()))

    async def add(self, hook: FoundHook, letter: Letter, stamps: Stamps) -> str | None:
        """Store a callback, and return why MongoDB refused it, if it did."""
        document = callback_document(hook, letter, stamps, self._database.now_ms())
        return (await self._database.insert(MAIL, [document])).refused.get(0)

    async def withdraw(self, key: str, letter: Letter) -> None:
        await self._database.delete(MAIL, [{"_id": mail_id(key, letter.dedupe_id)}])


def _letters(key: str, digest: str) -> Document:
    return under(mail_id(key, f"signal:{digest[:16]}"))
