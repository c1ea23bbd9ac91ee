"""Retention: removing finished runs, old dedupe ids and idle meters."""

from collections.abc import Collection

from headrace.model.runs import STORED_FORMAT
from headrace.store import transitions
from headrace.store.database import Database
from headrace.store.names import Names
from headrace.store.schema import LAPSING, PER_RUN, RUNS, grouped, under
from headrace.store.transition_kinds import update_heads

_BATCH = 1000


class Expiry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def workflows(self, ended_before: int) -> Names:
        return Names(self._database, "workflow", {"ended": {"$lt": ended_before}}, "ended")

    async def remove_runs(self, workflows: Collection[str], ended_before: int) -> int:
        """Remove a batch of finished runs with all that is stored for them, and return how many.

        The head is marked first, which stops a retry, and deleted last, so that a crash leaves no remains.
        """
        database = self._database
        where = {"workflow": {"$in": list(workflows)}, "ended": {"$lt": ended_before}, "v": {"$lte": STORED_FORMAT}}
        # A head without an epoch cannot be marked, and must not fill every batch.
        where["epoch"] = {"$gte": 0}
        found = await database.find(RUNS, where, fields=("epoch",), limit=_BATCH, index="ended")
        if not found:
            return 0
        marks = [
            transitions.MARK_EXPIRING.update(keys=keys, epoch=epoch, ended_before=ended_before)
            for epoch, keys in grouped((head["epoch"], head["_id"]) for head in found).items()
        ]
        await update_heads(database, marks)
        marked = transitions.EXPIRE.where(keys=[head["_id"] for head in found])
        keys = [head["_id"] for head in await database.find(RUNS, marked, fields=())]
        if keys:
            for collection in PER_RUN:
                await database.delete(collection, [{"_id": under(key)} for key in keys])
            await database.delete(RUNS, [marked])
        return len(keys)

    async def remove_lapsed(self) -> int:
        """Remove a batch of the documents whose `expires` has passed, and return how many."""
        removed = 0
        for collection in LAPSING:
            lapsed = {"expires": {"$lt": self._database.now_ms()}}
            if found := await self._database.find(collection, lapsed, fields=(), limit=_BATCH, index="expires"):
                ids = [document["_id"] for document in found]
                removed += await self._database.delete(collection, [{"_id": {"$in": ids}, **lapsed}])
        return removed
