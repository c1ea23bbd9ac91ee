"""Heartbeats. A worker whose document is gone is dead for good, and must take a new id to go on."""

from collections.abc import Collection, Iterable

from headrace.flows.expressions import can_evaluate
from headrace.model.features import FEATURES, Feature
from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Database, Document, Update
from headrace.store.schema import WORKERS


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def register(self, worker: str, expires: int, about: Document) -> None:
        features = FEATURES if can_evaluate() else FEATURES - {Feature.FLOWS}
        document = {"_id": worker, "v": STORED_FORMAT, "expires": expires, "features": sorted(map(str, features))}
        await self._database.insert(WORKERS, [document | about])

    async def beat(self, worker: str, expires: int, about: Document) -> bool:
        change = {"$set": {"expires": expires, **about}}
        return bool(await self._database.update(WORKERS, [Update({"_id": worker}, change)]))

    async def all(self) -> list[Document]:
        return await self._database.find(WORKERS, {"expires": {"$gte": 0}})

    async def condemn(self, before: int) -> None:
        """Delete the heartbeats that expired before that time, which makes their workers dead."""
        await self._database.delete(WORKERS, [{"expires": {"$lt": before}}])

    async def remove(self, workers: Collection[str]) -> None:
        await self._database.delete(WORKERS, [{"_id": {"$in": list(workers)}}])


def shared_features(workers: Iterable[Document]) -> set[str]:
    """The features that this process has, and every one of these workers too."""
    lists = (worker.get("features") for worker in workers)
    return set(map(str, FEATURES)).intersection(*(each if isinstance(each, list) else () for each in lists))
