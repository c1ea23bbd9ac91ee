"""The dates that `OnRowDate` triggers have taken from rows."""

from collections.abc import Collection, Iterable, Sequence

from headrace.model.row_dates import RowDate
from headrace.model.runs import escape
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.decoding import readable
from headrace.store.schema import ANY_NAME, DATES, grouped, to_document, under

_ALL_BUT_INPUT = tuple(name for name in RowDate.__struct_encode_fields__ if name not in ("_id", "input"))
_WORKSPACES_AT_ONCE = 1000


class RowDates:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, keys: Collection[str]) -> tuple[dict[str, RowDate], set[str]]:
        """The dates without their inputs, and the keys of those that cannot be decoded."""
        found = await self._database.find(DATES, {"_id": {"$in": list(keys)}}, fields=_ALL_BUT_INPUT)
        dates = {each.key: each for each in readable(DATES, found, RowDate)}
        return dates, {each["_id"] for each in found} - dates.keys()

    async def write(self, changes: Sequence[tuple[RowDate | None, RowDate]]) -> bool:
        """Replace each date that is still as it was read, and say whether all surely were."""
        new = [to_document(date) for old, date in changes if old is None]
        updates = [_replacement(old, date) for old, date in changes if old is not None]
        complete = not updates or await self._database.update(DATES, updates) == len(updates)
        if new:
            inserted = await self._database.insert(DATES, new)
            for why in inserted.refused.values():
                raise WriteRefused(f"MongoDB refused an insert into `{DATES}`: {why}")
            complete &= not inserted.duplicates
        return complete

    async def count(self, workspace: str | None, limit: int) -> int:
        where = {"workspace": workspace or ANY_NAME, "due": {"$gte": -(2**62)}}
        return await self._database.count(DATES, where, limit=limit, index="by_workspace")

    async def workspaces_with_due(self, after: str) -> list[str]:
        return await self._database.distinct(
            DATES, "workspace", self._is_due(), limit=_WORKSPACES_AT_ONCE, after=after, index="by_workspace"
        )

    async def due(self, workspace: str, limit: int) -> tuple[list[RowDate], list[str]]:
        """The earliest dates whose time has come, and the keys of those among them that cannot be decoded."""
        where = {"workspace": workspace, **self._is_due()}
        found = await self._database.find(
            DATES, where, sort=[("due", 1)], limit=limit, index="by_workspace", one_batch=True
        )
        dates = readable(DATES, found, RowDate)
        return dates, sorted({each["_id"] for each in found} - {each.key for each in dates})

    async def mark_fired(self, dates: Iterable[RowDate], revision: str, expires: int) -> None:
        """A date that has been moved meanwhile stays pending."""
        updates = [
            Update(
                {"_id": {"$in": keys}, "time": time},
                {
                    "$set": {"fired": time, "revision": revision} | ({} if stays else {"expires": expires}),
                    "$unset": {"due": "", "input": "", "placed": ""},
                },
            )
            for (time, stays), keys in grouped(((each.time, each.fires_past), each.key) for each in dates).items()
        ]
        if updates:
            await self._database.update(DATES, updates)

    async def put_off(self, keys: Sequence[str], until: int) -> None:
        if keys:
            where = {"_id": {"$in": list(keys)}, **self._is_due()}
            await self._database.update(DATES, [Update(where, {"$set": {"due": until}})])

    async def remove(self, dates: Sequence[RowDate]) -> None:
        if dates:
            await self._database.delete(DATES, [{"_id": each.key, "revision": each.revision} for each in dates])

    async def remove_of_flow(self, workspace: str, name: str, before: str) -> None:
        """Those of its earlier triggers, whose names begin with the time at which they were published."""
        where = {"_id": under(escape(workspace)), "workflow": name, "of_app": None, "trigger": {"$lt": before}}
        await self._database.delete(DATES, [where])

    def _is_due(self) -> Document:
        return {"due": {"$lte": self._database.now_ms()}}


def _replacement(old: RowDate, date: RowDate) -> Update:
    fields = to_document(date)
    del fields["_id"]
    gone = [name for name in (*_ALL_BUT_INPUT, "input") if name not in fields]
    return Update({"_id": old.key, "revision": old.revision}, {"$set": fields, "$unset": dict.fromkeys(gone, "")})
