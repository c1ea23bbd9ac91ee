"""The queues of steps that wait for a limit."""

from collections.abc import Collection, Iterable, Sequence

from headrace.model.errors import HeadraceError
from headrace.model.runs import escape
from headrace.model.step_limits import StepTicket
from headrace.store.database import Database, Document, Update, is_missing_index
from headrace.store.decoding import readable
from headrace.store.schema import ANY_NAME, STEP_TICKETS, any_of, grouped, to_document, under


class StepTickets:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def insert(self, tickets: Sequence[StepTicket]) -> None:
        await self._database.insert(STEP_TICKETS, to_document(tickets))

    async def get(self, ids: Collection[str]) -> dict[str, StepTicket]:
        return {each.id: each for each in await self._readable({"_id": any_of(ids)})}

    async def front(self, division: str, limit: int) -> list[StepTicket]:
        sort = [("turn", 1), ("order", 1)]
        found = await self._database.find(STEP_TICKETS, {"division": division}, sort=sort, limit=limit, index="queue")
        tickets = readable(STEP_TICKETS, found, StepTicket)
        if len(tickets) < len(found):
            # They would fill the front for ever.
            damaged = {each["_id"] for each in found} - {each.id for each in tickets}
            await self._update([Update({"_id": any_of(damaged)}, {"$unset": {"division": ""}})])
            return await self.front(division, limit)
        return tickets

    async def last_turn(self, division: str, workspace: str) -> int:
        where = {"workspace": workspace, "division": division}
        found = await self._database.find(
            STEP_TICKETS, where, fields=("turn",), sort=[("turn", -1)], limit=1, index="by_workspace"
        )
        return turn if found and isinstance(turn := found[0].get("turn"), int) else -1

    async def renew(self, tickets: Iterable[StepTicket]) -> None:
        """Store what their runs' owners say of them."""
        alike = grouped(((each.epoch, each.division, each.turn, each.called), each.id) for each in tickets)
        updates = []
        for (epoch, division, turn, called), ids in alike.items():
            sets: Document = {"epoch": epoch, "division": division, "turn": turn}
            change = {"$set": sets, "$unset": {"called": ""}} if called is None else {"$set": sets | {"called": called}}
            updates.append(Update({"_id": any_of(ids), "epoch": {"$lte": epoch}}, change))
        await self._update(updates)

    async def mark_called(self, ids: Collection[str], now: int) -> None:
        await self._update([Update({"_id": any_of(ids), "called": None}, {"$set": {"called": now}})])

    async def set_aside(self, tickets: Iterable[StepTicket]) -> None:
        """Take them out of their queues, unless their runs have come since they were read."""
        await self._update(
            [
                Update({"_id": any_of(ids), "called": called}, {"$unset": {"division": ""}})
                for called, ids in grouped((each.called, each.id) for each in tickets).items()
            ]
        )

    async def remove(self, tickets: Iterable[tuple[str, int]]) -> None:
        """Each id comes with the epoch of the owner that gives it up."""
        by_epoch = grouped((epoch, identity) for identity, epoch in tickets)
        filters = [{"_id": any_of(ids), "epoch": {"$lte": epoch}} for epoch, ids in by_epoch.items()]
        await self._database.delete(STEP_TICKETS, filters)

    async def remove_earlier(self, runs: Iterable[tuple[str, int]]) -> None:
        """Remove the tickets that these runs had before these epochs."""
        await self._database.delete(STEP_TICKETS, [{"_id": under(key), "epoch": {"$lt": epoch}} for key, epoch in runs])

    async def count(self, most: int, *, workspace: str | None = None, limit: str = "", division: str = "") -> int:
        where: Document = {"division": division or (under(escape(limit)) if limit else ANY_NAME)}
        where, index = (where, "queue") if workspace is None else (where | {"workspace": workspace}, "by_workspace")
        try:
            return await self._database.count(STEP_TICKETS, where, limit=most, index=index)
        except HeadraceError as error:
            if not is_missing_index(error):
                raise
            return 0

    async def _readable(self, where: Document) -> list[StepTicket]:
        """A damaged ticket is deleted, so that its step can take a new one."""
        found = await self._database.find(STEP_TICKETS, where)
        tickets = readable(STEP_TICKETS, found, StepTicket)
        if damaged := {each["_id"] for each in found} - {each.id for each in tickets}:
            await self._database.delete(STEP_TICKETS, [{"_id": any_of(damaged)}])
        return tickets

    async def _update(self, updates: Sequence[Update]) -> None:
        if updates:
            await self._database.update(STEP_TICKETS, updates)
