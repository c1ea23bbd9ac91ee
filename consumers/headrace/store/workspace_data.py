"""Where a workspace's documents are, in every collection."""

from collections.abc import AsyncIterator, Sequence

from headrace.model.controls import RETENTION, is_of_workspace, limits_id, retention_id
from headrace.model.runs import STORED_FORMAT, Head, escape
from headrace.store import schema, transitions
from headrace.store.database import Database, Document
from headrace.store.paging import by_id
from headrace.store.schema import CLOSINGS, CONTROLS, KEYS, METERS, PER_RUN, RUNS, TICKETS, under

# They hold nothing of any workspace. A test demands that each collection is here or in `_places`.
OF_THE_FLEET = (schema.WORKERS, schema.LISTENERS, schema.REDRIVES, schema.WATCHERS, schema.STEP_LIMITS, schema.OFFERS)
_AT_ONCE = 500


def _places(workspace: str) -> list[tuple[str, Document, str]]:
    """Collections, filters and their indexes, in the order of erasing. What lets more in goes first."""
    scope = escape(workspace)
    return [
        (KEYS, {"workspace": workspace}, "_id_"),
        (schema.SECRETS, {"_id": under(scope)}, "_id_"),
        (schema.FLOW_WEBHOOKS, {"_id": under(scope)}, "_id_"),
        *((each, {"_id": under(scope)}, "_id_") for each in (schema.FLOWS, schema.FLOW_VERSIONS, schema.FLOW_TREES)),
        *(
            (each, {"_id": under(scope)}, "_id_")
            for each in (schema.SCHEDULES, schema.DATES, schema.DATA_KEYS, CLOSINGS, RUNS, *PER_RUN)
        ),
        (TICKETS, {"lock": under(scope)}, "waiting"),
        (schema.LOCKS, {"_id": under(scope)}, "_id_"),
        (schema.DIVISIONS, {"workspace": workspace}, "by_workspace"),
        (METERS, {"_id": f"soft/{scope}"}, "_id_"),
        *((METERS, {"_id": under(f"{kind}/{scope}")}, "_id_") for kind in ("hard", "rate")),
        *((CONTROLS, {"_id": each}, "_id_") for each in (limits_id(workspace), retention_id(workspace, None))),
        (CONTROLS, {"_id": under(f"{RETENTION}/{scope}")}, "_id_"),
    ]


async def batches_of(database: Database, workspace: str) -> AsyncIterator[tuple[str, list[str]]]:
    """Ids by collection. The caller deletes each batch before it asks for the next."""
    for collection, where, index in _places(workspace):
        is_range = isinstance(where.get("_id"), dict)
        sort = [("_id", 1)] if is_range else None
        while found := await database.find(collection, where, fields=(), sort=sort, limit=_AT_ONCE, index=index):
            yield collection, [document["_id"] for document in found]
            if is_range:
                # MongoDB would otherwise step over all that has just been deleted.
                where = {"_id": where["_id"] | {"$gt": found[-1]["_id"]}}
    async for page in by_id(database, CONTROLS, {"_id": under("workflow")}, fields=()):
        if switches := [each["_id"] for each in page if is_of_workspace(each["_id"], workspace)]:
            yield CONTROLS, switches


async def delete_batch(database: Database, collection: str, ids: Sequence[str]) -> None:
    if collection == KEYS:
        # A server with no key at all is open to anyone on its machine.
        await database.insert(KEYS, [{"_id": "erased", "v": STORED_FORMAT, "revoked": 0}])
    if collection == RUNS:
        await database.delete(RUNS, [transitions.ERASE.where(keys=list(ids))])
    else:
        await database.delete(collection, [{"_id": {"$in": list(ids)}}])


async def delete_late_runs(database: Database, heads: Sequence[Head]) -> None:
    """Delete runs that a stale worker stored after their workspace was erased."""
    for collection in PER_RUN:
        await database.delete(collection, [{"_id": under(head.key)} for head in heads])
    erased = [transitions.ERASE.where(keys=[head.key], order=head.order) for head in heads]
    await database.delete(RUNS, erased)
