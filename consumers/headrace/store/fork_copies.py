"""The first pages of a fork's journal, on their way from the client that copied them to the fork's first owner.

The client cannot write them to the journal, since the fork has no head yet and its id may turn out to be another
run's. They lie among the fork's mail, where they lapse if its start never comes, and where no inbox shows them.
"""

import hashlib
from collections.abc import Iterable, Sequence

from headrace.model.durations import DAY_MS
from headrace.model.encrypted import decrypted
from headrace.model.journal import Entry, decode_entries
from headrace.model.runs import STORED_FORMAT, Head
from headrace.model.topics import RETENTION_DAYS
from headrace.store.database import Database, Update, WriteRefused
from headrace.store.journal import draft
from headrace.store.schema import MAIL, under

_KEEP_MS = (RETENTION_DAYS + 1) * DAY_MS


class ForkCopies:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, key: str, entries: Sequence[Entry]) -> tuple[str, int]:
        """Store entries for the fork with this key. Returns the id of the copy, and how many pages it has."""
        pages: list[bytes] = []
        while entries:
            page = draft(key, 0, 0, entries)
            pages.append(page.document["entries"])
            entries = entries[page.size :]
        digest = hashlib.blake2b(digest_size=12)
        for data in pages:
            digest.update(data)
        copy_id, expires = digest.hexdigest(), self._database.now_ms() + _KEEP_MS
        for number, data in enumerate(pages):
            document = {"_id": _id(key, copy_id, number), "v": STORED_FORMAT, "answer": data, "expires": expires}
            for reason in (await self._database.insert(MAIL, [document])).refused.values():
                raise WriteRefused(f"MongoDB refused the fork's copy of the journal: {reason}")
        return copy_id, len(pages)

    async def keep(self, forks: Iterable[Head]) -> None:
        """Let the copies last as long as their forks, which may be held for any time."""
        ids = [_id(head.key, head.copy_id, number) for head in forks for number in range(head.copy_pages)]
        await self._database.update(MAIL, [Update({"_id": {"$in": ids}}, {"$unset": {"expires": ""}})])

    async def page(self, fork: Head, number: int) -> list[Entry] | None:
        """None if it is gone or damaged. Raises KeyMissing."""
        found = await self._database.find(MAIL, {"_id": _id(fork.key, fork.copy_id, number)})
        try:
            return list(decode_entries(decrypted(found[0]["answer"], "The copy")))
        except (LookupError, TypeError, ValueError):
            return None

    async def remove(self, fork: Head) -> None:
        await self._database.delete(MAIL, [{"_id": under(f"{fork.key}/copy")}])


def _id(key: str, copy_id: str, number: int) -> str:
    return f"{key}/copy/{copy_id}/{number}"
