"""Starts that wait in groups, and the closings that merge them into runs."""

from collections.abc import Collection, Iterable, Sequence

from headrace.model.errors import Code
from headrace.model.groups import BATCH, DEBOUNCE, UNGROUPED, Closing, Member
from headrace.model.runs import Failure, Head
from headrace.store import transitions
from headrace.store.database import Database, Document
from headrace.store.decoding import readable
from headrace.store.names import Names
from headrace.store.schema import CLOSINGS, RUNS, grouped, to_document
from headrace.store.transition_kinds import update_heads

GROUPED = {"$in": [BATCH, DEBOUNCE]}
_BY_ARRIVAL = ("group", "arrived", "order")
_MEMBER = Member.__struct_fields__
_CLOSINGS_AT_ONCE = 4


def merged_error(into: str) -> Failure:
    """Stored with a merged start for the first release's clients, which cannot follow it."""
    return Failure(Code.MERGED.value, f"Run {into} took its place")


class Groups:
    def __init__(self, database: Database) -> None:
        self._database = database

    def workspaces(self, reason: str) -> Names:
        """Those with a start that waits for this reason, and is to be looked at."""
        return Names(self._database, "workspace", {"reason": reason, **self._to_look_at()}, "look")

    def _to_look_at(self) -> Document:
        return {"look": {"$lte": self._database.now_ms()}}

    async def next_to_close(self, workspace: str, limit: int, *, but: Collection[str] = (), due: bool) -> list[str]:
        """The groups of the `limit` starts that are to be looked at first. With `due`, only if it is time."""
        where = {"reason": GROUPED, "workspace": workspace, "group": {"$nin": list(but)}}
        where |= self._to_look_at() if due else {"look": {"$gte": 0}}
        found = await self._database.find(RUNS, where, fields=("group",), sort=[("look", 1)], limit=limit, index="look")
        return list(dict.fromkeys(each["group"] for each in found if isinstance(each.get("group"), str)))

    async def ungrouped(self, workspace: str, limit: int, workflow: str | None = None) -> list[str]:
        """The keys of starts whose time has come, and that have no group."""
        where = {"reason": UNGROUPED, "workspace": workspace, **self._to_look_at()}
        where |= {} if workflow is None else {"workflow": workflow}
        found = await self._database.find(RUNS, where, fields=(), sort=[("look", 1)], limit=limit, index="look")
        return [each["_id"] for each in found]

    async def members(self, group: str, limit: int, *, latest: bool = False) -> list[Member]:
        """The first to have arrived, or the latest, latest first."""
        sort = [(name, -1 if latest else 1) for name in _BY_ARRIVAL]
        found = await self._database.find(RUNS, {"group": group}, fields=_MEMBER, sort=sort, limit=limit, index="group")
        return readable(RUNS, found, Member)

    async def join(self, heads: Iterable[Head]) -> None:
        """Store the groups that these ungrouped starts have been given."""
        by_group = grouped(((head.group, head.reason, head.look, head.size), head) for head in heads)
        updates = [
            transitions.JOIN_GROUP.update(
                keys=[head.key for head in its],
                group=group,
                reason=reason,
                look=look,
                size=size,
                arrived=its[0].arrived,
            )
            for (group, reason, look, size), its in by_group.items()
        ]
        await update_heads(self._database, updates)

    async def refuse(self, failures: Iterable[tuple[str, Failure]]) -> None:
        now = self._database.now_ms()
        updates = [
            transitions.REFUSE_UNGROUPED.update(keys=keys, error=to_document(why), now=now)
            for why, keys in grouped((why, key) for key, why in failures).items()
        ]
        await update_heads(self._database, updates)

    async def look_later(self, starts: Iterable[tuple[list[str], int]], groups: Iterable[tuple[str, int, int]]) -> None:
        """Put off the look at whole groups, as far as they had arrived by a time, and then at single starts."""
        updates = [transitions.PUT_OFF_GROUP.update(group=name, by=by, look=look) for name, by, look in groups]
        updates += [transitions.PUT_OFF.update(keys=keys, look=look) for keys, look in starts]
        await update_heads(self._database, updates)

    async def merge(self, merges: Iterable[tuple[list[str], str, str]]) -> int:
        """Merge (keys, of a group, into a run), and count those that were still waiting."""
        now = self._database.now_ms()
        updates = [
            transitions.MERGE.update(
                keys=keys, group=group, merged_into=into, error=to_document(merged_error(into)), now=now
            )
            for keys, group, into in merges
            if keys
        ]
        return await update_heads(self._database, updates) if updates else 0

    async def begin(self, closings: Sequence[Closing]) -> list[Closing]:
        """Store closings, and return those whose groups nobody else is closing."""
        outcome = await self._database.insert(CLOSINGS, to_document(closings))
        lost = {closings[index].token for index in (*outcome.duplicates, *outcome.refused)}
        if ids := [closings[index].group for index in outcome.duplicates]:
            found = await self._database.find(CLOSINGS, {"_id": {"$in": ids}}, fields=("token",))
            lost -= {each.get("token") for each in found}
        return [each for each in closings if each.token not in lost]

    async def finish(self, closings: Collection[Closing]) -> None:
        ids, tokens = [each.group for each in closings], [each.token for each in closings]
        await self._database.delete(CLOSINGS, [{"_id": {"$in": ids}, "token": {"$in": tokens}}])

    async def abandoned(self, after: str) -> tuple[list[Closing], str]:
        """A page of the closings that are overdue, and where the next begins: nowhere after the last."""
        where = {"due": {"$lte": self._database.now_ms()}, "_id": {"$gt": after}}
        found = await self._database.find(CLOSINGS, where, sort=[("_id", 1)], limit=_CLOSINGS_AT_ONCE, index="due")
        return readable(CLOSINGS, found, Closing), found[-1]["_id"] if found else ""
