"""Large values, in parts under the key of the run that has them. A run has one copy of each, however often it is used.

A value is stored before anything names it, and that may never happen. So each is looked at when its `check` time comes,
and is removed if its run's head, mail and journal do not name it. That also clears up behind an entity.
"""

from collections.abc import AsyncIterator, Collection, Iterable

from msgspec import Raw

from headrace.model.durations import DAY_MS
from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.large_values import Reference, reference_of, references_in
from headrace.model.topics import RETENTION_DAYS
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.routing import run_of
from headrace.store.schema import JOURNAL, MAIL, RUNS, VALUES, grouped, under

_PART_BYTES = 1_000_000
# Small enough that other runs' commits get their turn on the connection and the event loop.
_PARTS_AT_ONCE = 4
# A message may lie in its lane, and then among the dead letters.
_SENT_MS = (2 * RETENTION_DAYS + 1) * DAY_MS
_WRITTEN_MS = DAY_MS
# After an outage, a write that names a value may still be on its way.
_SECOND_LOOK_MS = 3_600_000
_CHECKED_AT_ONCE = 200
_READ_AT_ONCE = 100


def _ids(key: str, reference: Reference) -> list[str]:
    return [f"{key}/{reference.digest}/{number:03}" for number in range(-(-reference.size // _PART_BYTES))]


class LargeValues:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, key: str, reference: Reference, json: bytes | Raw, *, sender: str | None = None) -> None:
        """Store a value, unless the run has it. A client names itself as the `sender`. Raises WriteRefused."""
        data = memoryview(json)

        async def parts() -> AsyncIterator[bytes]:
            for start in range(0, len(data), _PART_BYTES):
                yield bytes(data[start : start + _PART_BYTES])

        # A part that was there already may be on its way out.
        while not await self._keep(key, reference, sender) and not await self._insert(key, reference, parts(), sender):
            pass

    async def copy(self, source: str, key: str, references: Iterable[Reference], *, sender: str | None = None) -> None:
        """Give a run those of another's values that are still there. Raises KeyMissing and WriteRefused."""
        for each in references:
            while not await self._keep(key, each, sender) and await self.has(source, each):
                if await self._insert(key, each, self.parts(source, each), sender):
                    break

    async def _keep(self, key: str, reference: Reference, sender: str | None) -> bool:
        """Put off the removal of the parts that exist, and say whether all do."""
        ids = _ids(key, reference)
        change = {"$max": self._times(sender), "$unset": {"sender": "", "unused": ""}}
        return await self._database.update(VALUES, [Update({"_id": {"$in": ids}}, change)]) == len(ids)

    async def _insert(self, key: str, reference: Reference, parts: AsyncIterator[bytes], sender: str | None) -> bool:
        """Say whether every part was new."""
        fields = self._times(sender) | ({"sender": sender} if sender else {})
        ids, inserted = _ids(key, reference), 0
        for first in range(0, len(ids), _PARTS_AT_ONCE):
            batch = ids[first : first + _PARTS_AT_ONCE]
            documents = [{"_id": each, "data": data, **fields} for each in batch if (data := await anext(parts, None))]
            outcome = await self._database.insert(VALUES, documents)
            for reason in outcome.refused.values():
                raise WriteRefused(f"MongoDB refused a large value: {reason}")
            inserted += len(documents) - len(outcome.duplicates)
        return inserted == len(ids)

    def _times(self, sender: str | None) -> Document:
        now = self._database.now_ms()
        return {"check": now + _SENT_MS, "sent": now} if sender else {"check": now + _WRITTEN_MS}

    async def withdraw(self, key: str, reference: Reference, sender: str) -> None:
        """Remove a value whose message was not sent, unless anyone else has wanted it too."""
        await self._database.delete(VALUES, [{"_id": {"$in": _ids(key, reference)}, "sender": sender}])

    async def remove_all(self, keys: Collection[str]) -> None:
        await self._database.delete(VALUES, [{"_id": under(key)} for key in keys])

    async def has(self, key: str, reference: Reference) -> bool:
        ids = _ids(key, reference)
        return len(await self._database.find(VALUES, {"_id": {"$in": ids}}, fields=())) == len(ids)

    async def parts(self, key: str, reference: Reference, at_once: int = _PARTS_AT_ONCE) -> AsyncIterator[bytes]:
        """A value's parts in order, up to the first that is missing. Raises KeyMissing."""
        ids = _ids(key, reference)
        for first in range(0, len(ids), at_once):
            batch = ids[first : first + at_once]
            found = await self._database.find(VALUES, {"_id": {"$in": batch}}, fields=("data",))
            by_id = {document["_id"]: document.get("data") for document in found}
            for each in batch:
                if not isinstance(data := by_id.get(each), bytes):
                    return
                yield decrypted(data, "A large value")

    async def get(self, key: str, reference: Reference) -> bytes | None:
        """None if any of it is gone. Raises KeyMissing."""
        data = b"".join([part async for part in self.parts(key, reference)])
        return data if len(data) == reference.size else None

    async def remove_unused(self) -> bool:
        """Look at a batch of the parts whose time has come, and say whether there were any."""
        database = self._database
        due = {"check": {"$lt": database.now_ms()}}
        found = await database.find(VALUES, due, fields=("unused",), limit=_CHECKED_AT_ONCE, index="check")
        for key, parts in grouped((run_of(each["_id"]), each) for each in found).items():
            try:
                named = await self._named_by(key)
                used = {each["_id"] for each in parts if each["_id"].split("/")[2] in named}
            except KeyMissing:
                used = {each["_id"] for each in parts}
            unused, now = [each["_id"] for each in parts if each["_id"] not in used], database.now_ms()
            await database.delete(VALUES, [{"_id": {"$in": unused}, "unused": True, **due}])
            keep = {"$set": {"check": now + _SENT_MS}, "$unset": {"unused": ""}}
            doubt = {"$set": {"check": now + _SECOND_LOOK_MS, "unused": True}}
            updates = [Update({"_id": {"$in": sorted(used)}}, keep), Update({"_id": {"$in": unused}, **due}, doubt)]
            await database.update(VALUES, updates)
        return bool(found)

    async def _named_by(self, key: str) -> set[str]:
        """The digests that a run names. They are read in the order in which a value moves: from mail to the journal."""
        named: set[Reference | None] = set()
        for head in await self._database.find(RUNS, {"_id": key}, fields=("input", "types")):
            decrypted(head.get("input", b""), "The input")
            named.add(reference_of(str(head.get("types", ""))))
        for collection, fields in ((MAIL, ("letter", "answer")), (JOURNAL, ("entries",))):
            ids = under(key)
            while found := await self._database.find(
                collection, {"_id": ids}, fields=fields, sort=[("_id", 1)], limit=_READ_AT_ONCE, one_batch=True
            ):
                stored = (data for each in found for name in fields if isinstance(data := each.get(name), bytes))
                named.update(*(references_in(decrypted(data, "The run")) for data in stored))
                ids = ids | {"$gt": found[-1]["_id"]}
        return {each.digest for each in named if each}
