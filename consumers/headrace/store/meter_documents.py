"""Meters as stored. Each is written only if it is as it was read."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from headrace.model.errors import Refused
from headrace.model.meters import Meter, Reading, TokenLease
from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Database, Document, Update
from headrace.store.schema import METERS, from_document
from headrace.store.unreadable import report_unreadable

# A write is known by its token among the latest few, even if another replica has written since.
_TOKENS_KEPT = 8


class StoredMeter(msgspec.Struct, frozen=True, gc=False):
    v: int
    used: float
    at: int
    token: str
    earlier: list[str]
    leases: tuple[TokenLease, ...] = ()
    recalled: int | None = None

    @property
    def reading(self) -> Reading:
        return Reading(self.used, self.at, self.leases, self.recalled)


class Written(NamedTuple):
    """The meters that another write got to first. If there are any, all of the batch have been read again."""

    lost: set[Meter]
    stored: dict[str, StoredMeter]


# It stands in for an unreadable meter, so that what that limits waits until it has expired or been repaired.
_USED_UP = StoredMeter(STORED_FORMAT, 2**62, 2**62, "", [])


class MeterDocuments:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, ids: Collection[str]) -> dict[str, StoredMeter]:
        found = await self._database.find(METERS, {"_id": {"$in": list(ids)}}) if ids else []
        return {document["_id"]: _decode(document) for document in found}

    async def recalled(self, since: int) -> set[str]:
        found = await self._database.find(METERS, {"recalled": {"$gte": since}}, fields=(), index="recalled")
        return {document["_id"] for document in found}

    async def write(self, changes: Mapping[Meter, tuple[StoredMeter | None, Reading]], token: str) -> Written:
        now = self._database.now_ms()
        inserts, updates = [], []
        for meter, (old, reading) in changes.items():
            new: Document = {"used": reading.used, "at": reading.at, "token": token}
            new["expires"] = meter.expires(reading, now)
            optional = {"leases": list(map(list, reading.leases)), "recalled": reading.recalled}
            new |= {name: value for name, value in optional.items() if value}
            if old is None:
                inserts.append({"_id": meter.id, "v": STORED_FORMAT, "earlier": [], **new})
                continue
            change = {"$set": new | {"earlier": [old.token, *old.earlier][:_TOKENS_KEPT]}}
            if gone := [name for name in optional if getattr(old, name) and name not in new]:
                change["$unset"] = dict.fromkeys(gone, "")
            updates.append(Update({"_id": meter.id, "token": old.token}, change))
        doubt = bool(inserts and (await self._database.insert(METERS, inserts)).duplicates)
        doubt |= bool(updates) and await self._database.update(METERS, updates) != len(updates)
        if not doubt:
            return Written(set(), {})
        stored = await self.read([meter.id for meter in changes])
        return Written({meter for meter in changes if not _has(stored.get(meter.id), token)}, stored)


def _decode(document: Document) -> StoredMeter:
    try:
        return from_document(document, StoredMeter)
    except (msgspec.ValidationError, TypeError, Refused):
        report_unreadable(METERS, document["_id"])
        return _USED_UP


def _has(stored: StoredMeter | None, token: str) -> bool:
    return stored is not None and (stored.token == token or token in stored.earlier)
