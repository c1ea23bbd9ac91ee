"""Removing finished runs, old dedupe ids and idle meters."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import fields

from headrace.model.runs import FINISHED, STORED_FORMAT, Head, child_mark, order_at
from headrace.store import transitions
from headrace.store.database import Database, Document
from headrace.store.decoding import decode
from headrace.store.names import Names
from headrace.store.schema import JOURNAL, LAPSING, MAIL, PER_RUN, RUNS, STREAMS, VALUES, grouped, under
from headrace.store.transition_kinds import update_heads

_BATCH = 1000
# The workflow that tombstones have.
TOMBSTONES = ("",)
_OF_A_CHILD = ("parent", *(each.name for each in fields(Head) if each.required and each.name != "key"))


class Expired(NamedTuple):
    """The runs of some workflows that ended before a time: in one workspace, or in all but the `spared`."""

    workflows: Collection[str]
    ended_before: int
    workspace: str | None = None
    spared: Collection[str] = ()
    ended_from: int = 0

    def where(self) -> Document:
        where: Document = {"workflow": {"$in": list(self.workflows)}, "ended": {"$lt": self.ended_before}}
        if self.workspace is not None:
            # A run arrives before it ends, and that bound is in the workspace's index.
            statuses = {"$in": [status.value for status in FINISHED]}
            where |= {"workspace": self.workspace, "status": statuses, "order": {"$lt": order_at(self.ended_before)}}
        elif self.spared:
            where["workspace"] = {"$nin": list(self.spared)}
            where["ended"]["$gte"] = self.ended_from
        return where


class Expiry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def workflows(self, ended_before: int) -> Names:
        return Names(self._database, "workflow", {"ended": {"$lt": ended_before}}, "ended")

    async def remove_runs(self, runs: Expired, *, tombstones: bool = False) -> int:
        """Remove a batch of finished runs with all that is stored for them, and return how many.

        The head is marked first, which stops a retry, and removed last, so that a crash leaves no remains.
        """
        # A head without an epoch cannot be marked, and must not fill every batch.
        where = runs.where() | {"v": {"$lte": STORED_FORMAT}, "epoch": {"$gte": 0}}
        index = "ended" if runs.workspace is None else "by_workspace"
        found = await self._database.find(RUNS, where, fields=("epoch",), limit=_BATCH, index=index)
        if not found:
            return 0
        marks = [
            transitions.MARK_EXPIRING.update(keys=keys, epoch=epoch, ended_before=runs.ended_before)
            for epoch, keys in grouped((head["epoch"], head["_id"]) for head in found).items()
        ]
        await update_heads(self._database, marks)
        return len(await self.remove_marked([head["_id"] for head in found], tombstones=tombstones))

    async def mark_deleting(self, heads: Sequence[Head]) -> bool:
        """Stop these finished runs from being retried. False if any has changed since it was read."""
        by_epoch = grouped((head.epoch, head.key) for head in heads).items()
        marks = [transitions.MARK_DELETING.update(keys=keys, epoch=epoch) for epoch, keys in by_epoch]
        return await update_heads(self._database, marks) == len(heads)

    async def remove_marked(self, keys: Sequence[str], *, tombstones: bool) -> list[str]:
        """Remove those of these runs that are marked, and return their keys."""
        database, marked = self._database, transitions.EXPIRE.where(keys=list(keys))
        heads = await database.find(RUNS, marked, fields=("workflow", "ended", "streams", "deleted"))
        if not (keys := [head["_id"] for head in heads]):
            return []
        for collection in PER_RUN:
            # Claims stay with a tombstone, and go on fencing off the run's former owners.
            but_claims = {"entries": {"$exists": True}} if tombstones and collection == JOURNAL else {}
            filters: list[Document] = [{"_id": under(key), **but_claims} for key in keys]
            if collection == STREAMS:
                # A tombstone no longer says, and a former owner may have written to its log since.
                filters = [{"_id": under(head["_id"])} for head in heads if head.get("streams") or "deleted" in head]
                if not filters:
                    continue
            # Most apps leave these empty, and one look costs less than a range for each run.
            if collection not in (JOURNAL, MAIL) and not await database.find(collection, {}, fields=(), limit=1):
                continue
            if collection == VALUES and not tombstones:
                # A value that was sent after the run's end may be for the next run of its id.
                earlier = {"$lte": max(head.get("ended", 0) for head in heads)}
                filters = [where | {"sent": sent} for where in filters for sent in (None, earlier)]
            await database.delete(collection, filters)
        if tombstones:
            updates = [
                transitions.LEAVE_TOMBSTONE.update(keys=its, workflow_was=workflow, now=database.now_ms())
                for workflow, its in grouped((head["workflow"], head["_id"]) for head in heads).items()
            ]
            await update_heads(database, updates)
        else:
            await database.delete(RUNS, [marked])
        return keys

    async def has_tombstones(self, made_before: int) -> bool:
        where = Expired(TOMBSTONES, made_before).where()
        return bool(await self._database.find(RUNS, where, fields=(), limit=1, index="ended"))

    async def awaited_children(self, parents: Sequence[Head]) -> list[Head]:
        """Without their inputs. An earlier run of a parent's id may have left children too, and those are left out."""
        by_id = {parent.run_id: parent for parent in parents}
        where = {"parent": {"$in": list(by_id)}, "workspace": parents[0].workspace, "awaited": True}
        found = await self._database.find(RUNS, where, fields=_OF_A_CHILD, index="awaited")
        children = (decode(RUNS, document, Head) for document in found)
        return [each for each in children if each.order.endswith(child_mark(by_id[each.parent or ""], each.run_id))]

    async def remove_lapsed(self) -> int:
        """Remove a batch of the documents whose `expires` has passed, and return how many."""
        removed = 0
        for collection in LAPSING:
            lapsed = {"expires": {"$lt": self._database.now_ms()}}
            if found := await self._database.find(collection, lapsed, fields=(), limit=_BATCH, index="expires"):
                ids = [document["_id"] for document in found]
                removed += await self._database.delete(collection, [{"_id": {"$in": ids}, **lapsed}])
        return removed
