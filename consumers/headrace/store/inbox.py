"""The inbox. A letter's document outlives it as its dedupe id, and as the place of its answer."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec

from headrace.model.durations import DAY_MS
from headrace.model.letters import Delivery, Letter, Reply
from headrace.model.runs import STORED_FORMAT, Stamps, Status
from headrace.model.topics import RETENTION_DAYS
from headrace.store.database import Database, Document, Update
from headrace.store.schema import MAIL, RUNS, check_format, grouped, is_newer

PAGE = 500
_DEDUPE_MS = (RETENTION_DAYS + 1) * DAY_MS
_READ = {"rank": "", "letter": "", "due": ""}
_encode = msgspec.json.Encoder().encode
_letter = msgspec.json.Decoder(Letter).decode
_reply = msgspec.json.Decoder(Reply).decode


class Unread(NamedTuple):
    letters: list[Letter]
    # The page was full.
    more: bool = False


class DueLetter(NamedTuple):
    key: str
    letter: Letter
    # False for a delayed letter; True for one that has waited for a run that was not there.
    orphan: bool


def mail_id(key: str, dedupe_id: str) -> str:
    return f"{key}/{dedupe_id}"


def _rank(letter: Letter) -> int:
    return int(letter.is_message)


class Inbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def insert(self, deliveries: Sequence[Delivery], stamps: Stamps) -> dict[int, str]:
        """Returns the positions that MongoDB refuses. A delayed letter stays out of sight until `show`."""
        now = self._database.now_ms()
        documents = []
        for key, letter, not_before in deliveries:
            document = {"_id": mail_id(key, letter.dedupe_id), "v": STORED_FORMAT, "run": key}
            document |= {"order": stamps.next(not_before or now), "letter": _encode(letter)}
            documents.append(document | ({"rank": _rank(letter)} if not_before is None else {"due": not_before}))
        return (await self._database.insert(MAIL, documents, ordered=True)).refused

    async def ring(self, keys: Collection[str]) -> None:
        """Raise the mail counts, and make waiting runs due.

        A release before the first update is caught by the second, and one after it misses its count. A run that
        is claimed between the two gets neither, and reads its inbox after the claim.
        """
        runs, count = {"_id": {"$in": list(keys)}}, {"$inc": {"mail": 1}}
        wake = {"$set": {"status": Status.ENQUEUED.value, "due": self._database.now_ms()}, **count}
        updates = [
            Update({**runs, "status": {"$ne": Status.WAITING.value}}, count),
            Update({**runs, "status": Status.WAITING.value}, wake),
        ]
        await self._database.update(RUNS, updates)

    async def unread(self, keys: Collection[str], *, messages_only: bool = False) -> dict[str, Unread]:
        """The first page of each inbox that is not empty."""
        result: dict[str, Unread] = {}
        left = list(keys)
        while left:
            where = {"run": {"$in": left}, "rank": {"$gte": int(messages_only)}}
            sort = [("run", 1), ("rank", 1), ("order", 1)]
            found = await self._database.find(MAIL, where, sort=sort, limit=PAGE, index="unread")
            pages = grouped((each["run"], _letter(each["letter"])) for each in found if not is_newer(each))
            result |= {key: Unread(letters) for key, letters in pages.items()}
            if len(found) < PAGE:
                break
            cut_short = found[-1]["run"]
            if cut_short == found[0]["run"]:
                result[cut_short] = Unread(pages[cut_short], more=bool(pages[cut_short]))
                left = [key for key in left if key > cut_short]
            else:
                left = [key for key in left if key >= cut_short]
        return result

    async def settle(self, read: Iterable[str], answers: Iterable[tuple[str, Reply]]) -> None:
        """Take letters out of the inbox, by mail id. The first answer to an update stands."""
        now = self._database.now_ms()
        expires = {"expires": now + _DEDUPE_MS}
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
        now = self._database.now_ms()
        fields = {"v": STORED_FORMAT, "answered": now, "expires": now + keep_ms}
        documents = [{"_id": identity, "answer": _encode(reply), **fields} for identity, reply in answers]
        await self._database.insert(MAIL, documents)

    async def answers(self, ids: Collection[str]) -> dict[str, Reply]:
        where = {"_id": {"$in": list(ids)}, "answered": {"$exists": True}}
        found = await self._database.find(MAIL, where, fields=("v", "answer"))
        for document in found:
            check_format(document)
        return {document["_id"]: _reply(document["answer"]) for document in found}

    async def mark_orphans(self, keys: Collection[str]) -> None:
        """These runs are not stored. Their mail is looked at again in a day."""
        where = {"run": {"$in": list(keys)}, "rank": {"$gte": 0}, "due": {"$exists": False}}
        change = {"$set": {"due": self._database.now_ms() + DAY_MS}}
        await self._database.update(MAIL, [Update(where, change, index="unread")])

    async def due(self) -> list[DueLetter]:
        where = {"due": {"$lte": self._database.now_ms()}, "v": {"$lte": STORED_FORMAT}}
        found = await self._database.find(MAIL, where, sort=[("due", 1)], limit=PAGE, index="due")
        return [
            DueLetter(each["run"], _letter(each["letter"]), "rank" in each and "shown" not in each) for each in found
        ]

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
        """Letters for `missing` runs become orphans; the rest need no more looking at."""
        later = {"$set": {"due": self._database.now_ms() + DAY_MS}, "$unset": {"shown": ""}}
        groups = grouped((each.key in missing, mail_id(each.key, each.letter.dedupe_id)) for each in letters)
        updates = [
            Update({"_id": {"$in": ids}, "due": {"$exists": True}}, later if orphans else {"$unset": {"due": ""}})
            for orphans, ids in groups.items()
        ]
        if updates:
            await self._database.update(MAIL, updates)
