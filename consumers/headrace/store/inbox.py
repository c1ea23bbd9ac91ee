"""The inbox. A letter's document outlives it as its dedupe id, and as the place of its answer."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec

from headrace.model.durations import DAY_MS
from headrace.model.encrypted import decrypted, is_encrypted
from headrace.model.letters import Delivery, Letter, Reply, Unread
from headrace.model.runs import STORED_FORMAT, Stamps
from headrace.model.topics import RETENTION_DAYS
from headrace.store import transitions
from headrace.store.database import Database, Document, Update
from headrace.store.large import Room, allowance, fill_in, size_of
from headrace.store.schema import MAIL, check_format, grouped, is_newer
from headrace.store.transition_kinds import update_heads
from headrace.store.unreadable import report_unreadable

PAGE = 500
_PAGE_BYTES = 4_000_000
# MongoDB loads a letter to tell its size, so of large ones only a few are looked at.
_PAGE_OF_LARGE = 32
_LARGE_REMEMBERED = 1000
# Ranks: 0 is read before 1, which is messages. Each higher one holds the signals of one name that were set aside.
MESSAGES = 1
_ASIDE = 2
# An entity's handler may wait for these, so they go ahead of the messages that wait for it.
CALLBACKS_TO_ENTITY = 0.5
_URGENT_BYTES = 1000
_FIELDS = ("v", "run", "rank", "letter")
DEDUPE_MS = (RETENTION_DAYS + 1) * DAY_MS
_NO_KEY_MS = 10_000
_READ = {"rank": "", "letter": "", "due": ""}
_encode = msgspec.json.Encoder().encode
_letter = msgspec.json.Decoder(Letter).decode
_reply = msgspec.json.Decoder(Reply).decode


class DueLetter(NamedTuple):
    key: str
    letter: Letter
    # False for a delayed letter; True for one that has waited for a run that was not there.
    orphan: bool


def mail_id(key: str, dedupe_id: str) -> str:
    return f"{key}/{dedupe_id}"


def _rank(letter: Letter) -> int:
    return int(letter.is_message)


def aside_rank(name: str) -> int:
    return _ASIDE + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest())


def readable_letters(documents: Iterable[Document]) -> list[tuple[Document, Letter]]:
    """Decode letters, leaving out those that have been read meanwhile, or that this process cannot read."""
    letters = []
    for document in documents:
        try:
            if "letter" in document and not is_newer(document) and not is_encrypted(document["letter"]):
                letters.append((document, _letter(document["letter"])))
        except (msgspec.DecodeError, TypeError):
            report_unreadable(MAIL, document["_id"])
    return letters


def _any_encrypted(documents: Sequence[Document], decoded: Sequence[Letter]) -> bool:
    return len(decoded) < len(documents) and any(is_encrypted(each.get("letter")) for each in documents)


def _first_page(documents: Sequence[Document], most_bytes: int = _PAGE_BYTES) -> tuple[Sequence[Document], int]:
    """The first documents that fit in `most_bytes`, but at least one, and the size of their letters."""
    size_bytes = 0
    for count, document in enumerate(documents):
        if count and size_bytes + size_of(document, "letter") > most_bytes:
            return documents[:count], size_bytes
        size_bytes += size_of(document, "letter")
    return documents, size_bytes


class Inbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The runs whose last page was filled by a few letters.
        self._large: dict[str, None] = {}

    async def insert(self, deliveries: Sequence[Delivery], stamps: Stamps) -> dict[int, str]:
        """Store letters, and return why MongoDB refused any, by position. A delayed one is hidden until `show`."""
        now = self._database.now_ms()
        documents = []
        for key, letter, not_before, encrypted in deliveries:
            document = {"_id": mail_id(key, letter.dedupe_id), "v": STORED_FORMAT, "run": key}
            document |= {"order": stamps.next(not_before or now), "letter": _encode(letter) + encrypted}
            documents.append(document | ({"rank": _rank(letter)} if not_before is None else {"due": not_before}))
        return (await self._database.insert(MAIL, documents, ordered=True)).refused

    async def ring(self, keys: Collection[str], urgent: Collection[str] = ()) -> None:
        """Raise the mail counts, and make waiting runs due. The `urgent` among them go ahead of other due runs.

        These are two updates, and an owner may act between them. A run that is unclaimed before the first is woken by
        the second. An unclaim after the first fails on the mail count. A run that is claimed between the two gets
        neither update, but reads its inbox after the claim.
        """
        listed, now = list(keys), self._database.now_ms()
        updates = [transitions.COUNT_MAIL.update(keys=listed), transitions.WAKE.update(keys=listed, now=now)]
        if urgent:
            # Between the two, so that the count is raised once.
            updates.insert(1, transitions.WAKE.update(keys=list(urgent), now=now - DAY_MS))
        await update_heads(self._database, updates)

    async def unread(
        self, keys: Collection[str], room: Room | None = None, *, messages_only: bool = False
    ) -> dict[str, Unread]:
        """The first page of each inbox that is not empty. With `messages_only`, it includes those set aside.

        Of a page that `room` refuses, only small letters that are not messages are given, so that a cancel is seen.
        """
        room = room or allowance()
        pages: dict[str, tuple[Sequence[Document], Unread]] = {}
        large = [key for key in keys if key in self._large] if self._large else []
        usual = [key for key in keys if key not in self._large]
        for left, limit in [(usual, PAGE), *(([key], _PAGE_OF_LARGE) for key in large)]:
            while left:
                where = {"run": {"$in": left}, "rank": {"$gte": int(messages_only)}}
                sort = [("run", 1), ("rank", 1), ("order", 1)]
                found = await self._database.find(
                    MAIL, where, fields=_FIELDS, sort=sort, limit=limit, index="unread", spare="letter"
                )
                inboxes = grouped((each["run"], each) for each in found)
                cut_short = found[-1]["run"] if len(found) == limit else None
                if cut_short is not None and len(inboxes) > 1:
                    del inboxes[cut_short]
                for key, documents in inboxes.items():
                    pages[key] = await self._page(key, documents, key == cut_short, room, messages_only)
                left = [key for key in left if cut_short is not None and key >= cut_short and key not in pages]
        await fill_in(self._database, MAIL, "letter", [each for documents, _ in pages.values() for each in documents])
        result = {}
        for key, (chosen, page) in pages.items():
            letters = [letter for _, letter in readable_letters(chosen)]
            # A page of which nothing can be read would only be read again.
            more = page.more and bool(letters or page.refused_bytes)
            result[key] = page._replace(letters=letters, more=more, encrypted=_any_encrypted(chosen, letters))
        return result

    async def _page(
        self, key: str, documents: Sequence[Document], cut_short: bool, room: Room, aside_too: bool
    ) -> tuple[Sequence[Document], Unread]:
        wanted = documents if aside_too else [each for each in documents if each["rank"] < _ASIDE]
        has_aside = len(wanted) < len(documents)
        more = cut_short and not has_aside
        if more and not aside_too:
            where = {"run": key, "rank": {"$gte": _ASIDE}}
            has_aside = bool(await self._database.find(MAIL, where, fields=(), limit=1, index="unread"))
        page, size_bytes = _first_page(wanted)
        self._note_sizes(key, documents)
        refused_bytes = 0
        if not room(key, size_bytes):
            page, refused_bytes = [], size_bytes
        urgent = [each for each in wanted[len(page) :] if not each["rank"] and size_of(each, "letter") < _URGENT_BYTES]
        page = [*page, *urgent]
        return page, Unread((), more or len(page) < len(wanted), has_aside, refused_bytes)

    def _note_sizes(self, key: str, documents: Sequence[Document]) -> None:
        self._large.pop(key, None)
        if len(documents) >= _PAGE_OF_LARGE and len(_first_page(documents[:_PAGE_OF_LARGE])[0]) < _PAGE_OF_LARGE:
            self._large[key] = None
            if len(self._large) > _LARGE_REMEMBERED:
                del self._large[next(iter(self._large))]

    async def set_aside(self, key: str, letters: Iterable[Letter]) -> None:
        """Take these signals out of the way of those behind them. Each name keeps its order."""
        updates = [
            Update({"_id": {"$in": ids}, "rank": 1}, {"$set": {"rank": aside_rank(name)}})
            for name, ids in grouped((each.name, mail_id(key, each.dedupe_id)) for each in letters).items()
        ]
        await self._database.update(MAIL, updates)

    async def aside(self, key: str, names: Collection[str], room: Room) -> Unread:
        """The oldest signals of these names that were set aside."""
        where = {"run": key, "rank": {"$in": [aside_rank(name) for name in names]}}
        limit = _PAGE_OF_LARGE if key in self._large else PAGE
        found = await self._database.find(
            MAIL, where, fields=_FIELDS, sort=[("order", 1)], limit=limit, index="unread", spare="letter"
        )
        self._note_sizes(key, found)
        page, size_bytes = _first_page(found)
        if not room(key, size_bytes):
            return Unread(refused_bytes=size_bytes)
        await fill_in(self._database, MAIL, "letter", page)
        letters = [letter for _, letter in readable_letters(page)]
        return Unread(letters, encrypted=_any_encrypted(page, letters))

    async def settle(self, read: Iterable[str], answers: Iterable[tuple[str, Reply]]) -> None:
        """Take letters out of the inbox, by mail id. The first answer to an update stands."""
        now = self._database.now_ms()
        expires = {"expires": now + DEDUPE_MS}
        updates = [
            Update(
                {"_id": identity, "answered": {"$exists": False}},
                {"$set": {"answer": _encode(reply), "answered": now, **expires}, "$unset": _READ},
            )
            for identity, reply in answers
        ]
        if ids := list(read):
            updates.append(Update({"_id": {"$in": ids}}, {"$set": expires, "$unset": _READ}))
        if updates:
            await self._database.update(MAIL, updates)

    async def answer_queries(self, answers: Iterable[tuple[str, Reply]], keep_ms: int) -> None:
        """Store answers that have no letter, by mail id, for callers to read."""
        now = self._database.now_ms()
        fields = {"v": STORED_FORMAT, "answered": now, "expires": now + keep_ms}
        documents = [{"_id": identity, "answer": _encode(reply), **fields} for identity, reply in answers]
        await self._database.insert(MAIL, documents)

    async def answers(self, ids: Collection[str]) -> dict[str, Reply]:
        where = {"_id": {"$in": list(ids)}, "answered": {"$exists": True}}
        found = await self._database.find(MAIL, where, fields=("v", "answer"))
        for document in found:
            check_format(document)
        return {document["_id"]: _reply(decrypted(document["answer"], "The answer")) for document in found}

    async def mark_orphans(self, keys: Collection[str]) -> None:
        """Have the mail of these runs, which are not stored, looked at again in a day."""
        where = {"run": {"$in": list(keys)}, "rank": {"$gte": 0}, "due": {"$exists": False}}
        change = {"$set": {"due": self._database.now_ms() + DAY_MS}}
        await self._database.update(MAIL, [Update(where, change, index="unread")])

    async def due(self) -> list[DueLetter]:
        """The first page of delayed letters whose time has come, and of orphans to look at again."""
        where = {"due": {"$lte": self._database.now_ms()}, "v": {"$lte": STORED_FORMAT}}
        fields = (*_FIELDS, "shown")
        found = await self._database.find(
            MAIL, where, fields=fields, sort=[("due", 1)], limit=PAGE, index="due", spare="letter"
        )
        page, _ = _first_page(found, 2 * _PAGE_BYTES)
        await fill_in(self._database, MAIL, "letter", page)
        letters = readable_letters(page)
        if encrypted := {each["_id"] for each in page if is_encrypted(each.get("letter"))}:
            # They wait for a worker that has their key.
            later = {"$set": {"due": self._database.now_ms() + _NO_KEY_MS}}
            await self._database.update(MAIL, [Update({"_id": {"$in": sorted(encrypted)}, **where}, later)])
            page = [each for each in page if each["_id"] not in encrypted]
        if len(letters) < len(page):
            # Left due, unreadable letters would fill the front of every page for ever.
            unreadable = {each["_id"] for each in page} - {each["_id"] for each, _ in letters}
            await self._database.update(MAIL, [Update({"_id": {"$in": sorted(unreadable)}}, {"$unset": {"due": ""}})])
        return [DueLetter(each["run"], letter, "rank" in each and "shown" not in each) for each, letter in letters]

    async def show(self, letters: Iterable[DueLetter]) -> None:
        """Put delayed letters in their inboxes. They stay due until `look_again`, in case the ring is lost."""
        where: Document = {"letter": {"$exists": True}, "rank": {"$exists": False}}
        updates = [
            Update({"_id": {"$in": ids}, **where}, {"$set": {"rank": rank, "shown": True}})
            for rank, ids in grouped((_rank(e.letter), mail_id(e.key, e.letter.dedupe_id)) for e in letters).items()
        ]
        if updates:
            await self._database.update(MAIL, updates)

    async def look_again(self, letters: Iterable[DueLetter], missing: Collection[str]) -> None:
        """Take letters off the due list. Those for `missing` runs become orphans, and are due again in a day."""
        later = {"$set": {"due": self._database.now_ms() + DAY_MS}, "$unset": {"shown": ""}}
        groups = grouped((each.key in missing, mail_id(each.key, each.letter.dedupe_id)) for each in letters)
        updates = [
            Update({"_id": {"$in": ids}, "due": {"$exists": True}}, later if orphans else {"$unset": {"due": ""}})
            for orphans, ids in groups.items()
        ]
        if updates:
            await self._database.update(MAIL, updates)
