"""The mail that a timeline shows and a journal may not have: what is unread, and the signals that were refused."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from headrace.model.letters import Glance, Letter, glance_at
from headrace.model.runs import STORED_FORMAT, Failure
from headrace.store.database import Database
from headrace.store.inbox import DEDUPE_MS, readable_letters
from headrace.store.large import fill_in
from headrace.store.schema import MAIL, is_newer, under

_glance = msgspec.json.Decoder(Glance).decode


class ShownMail:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def unread(self, key: str, limit: int) -> list[Glance]:
        """The first letters of an inbox. Large ones are read singly."""
        where, sort = {"run": key, "rank": {"$gte": 0}}, [("run", 1), ("rank", 1), ("order", 1)]
        found = await self._database.find(
            MAIL, where, fields=("v", "letter"), sort=sort, limit=limit, index="unread", spare="letter"
        )
        glances: list[Glance] = []
        for document in found:
            await fill_in(self._database, MAIL, "letter", [document])
            glances += (glance_at(letter) for _, letter in readable_letters([document]))
            document.clear()
        return glances

    async def note_refused(self, signals: Iterable[tuple[str, Letter, Failure]]) -> None:
        """They have ids of their own, so that they are found with no search through the mail that was read."""
        now = self._database.now_ms()
        fields = {"v": STORED_FORMAT, "expires": now + DEDUPE_MS}
        documents = [
            {"_id": f"{key}/refused/{each.id}", "answer": msgspec.json.encode(glance_at(each, now, why)), **fields}
            for key, each, why in signals
        ]
        if documents:
            await self._database.insert(MAIL, documents)

    async def refused(self, key: str, limit: int) -> list[Glance]:
        found = await self._database.find(MAIL, {"_id": under(f"{key}/refused")}, sort=[("_id", -1)], limit=limit)
        glances = []
        for document in found:
            with suppress(msgspec.DecodeError, KeyError, TypeError):
                glances += [] if is_newer(document) else [_glance(document["answer"])]
        return glances
