"""Published flows: their versions, which never change, and the entries that say which is in force."""

from collections.abc import Collection, Sequence

from msgspec import Struct, field

from headrace.flows.definition import decode_outline
from headrace.model.durations import DAY_MS
from headrace.model.flows import FlowEntry, FlowVersion, Offers
from headrace.model.runs import STORED_FORMAT, escape, scoped
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.decoding import decode, readable
from headrace.store.paging import by_id
from headrace.store.schema import FLOW_TREES, FLOW_VERSIONS, FLOWS, OFFERS, to_document, under

_WORKSPACES_AT_ONCE = 100
_TREE_KEPT_MS = 400 * DAY_MS


class StoredVersion(Struct, omit_defaults=True):
    id: str = field(name="_id")
    v: int
    version: int
    published: int
    # The checked flow as JSON, and the text that its author wrote.
    document: bytes = b""
    text: str = ""
    # The id of the API key that published it, if one did.
    by: str | None = None


def _id_of(version: FlowVersion) -> str:
    return f"{scoped(version.workspace, version.name)}/{version.version:09}"


def _date_triggers(entry: FlowEntry | None) -> list[object]:
    return [options for kind, options in decode_outline(entry.outline).triggers if kind == "row_date"] if entry else []


class Flows:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def entries(self, workspaces: Collection[str]) -> list[FlowEntry]:
        """Those of deleted flows too."""
        ranges, entries = [{"_id": under(escape(each))} for each in workspaces], []
        for first in range(0, len(ranges), _WORKSPACES_AT_ONCE):
            found = await self._database.find(FLOWS, {"$or": ranges[first : first + _WORKSPACES_AT_ONCE]})
            entries += readable(FLOWS, found, FlowEntry)
        return entries

    async def entry(self, workspace: str, name: str) -> FlowEntry | None:
        found = await self._database.find(FLOWS, {"_id": scoped(workspace, name)})
        return decode(FLOWS, found[0], FlowEntry) if found else None

    async def has(self, name: str, workspace: str | None) -> bool:
        """Whether that workspace, or with None any, has published a flow of that name."""
        where = {"name": name} if workspace is None else {"_id": scoped(workspace, name)}
        return bool(await self._database.find(FLOWS, where, fields=(), limit=1, index="_id_"))

    async def any_in_force(self) -> bool:
        return bool(await self._database.find(FLOWS, {"version": {"$gt": 0}}, fields=(), limit=1, index="_id_"))

    async def changed_since(self, time_ms: int) -> list[Document]:
        where, fields = {"changed": {"$gte": time_ms}}, ("workspace", "name", "changed")
        return [
            each async for page in by_id(self._database, FLOWS, where, fields=fields, index="changed") for each in page
        ]

    async def replace(self, entry: FlowEntry, old: FlowEntry | None) -> bool:
        """Store an entry, unless another has taken the place of `old` meanwhile. It sets `changed`."""
        entry.changed = max(self._database.now_ms(), old.changed + 1 if old else 0)
        is_dated = _date_triggers(entry) == _date_triggers(old)
        entry.dates_since = (old.dates_since if old else 0) if is_dated else entry.changed
        document = to_document(entry) | ({} if is_dated else {"look": entry.changed})
        if old is None:
            return not (await self._database.insert(FLOWS, [document])).duplicates
        fields = {"disabled": False} | document
        where = {"_id": fields.pop("_id"), "changed": old.changed}
        return bool(await self._database.update(FLOWS, [Update(where, {"$set": fields})]))

    async def undated(self, but_workspaces: Collection[str], limit: int) -> list[FlowEntry]:
        """Flows whose dates are to be set anew, oldest first."""
        where = {"look": {"$lte": self._database.now_ms()}, "workspace": {"$nin": list(but_workspaces)}}
        found = await self._database.find(FLOWS, where, sort=[("look", 1)], limit=limit, index="look")
        return readable(FLOWS, found, FlowEntry)

    async def note_dated(self, entry: FlowEntry, again_at: int | None) -> None:
        change: Document = {"$unset": {"look": ""}} if again_at is None else {"$set": {"look": again_at}}
        await self._database.update(FLOWS, [Update({"_id": entry.key, "dates_since": entry.dates_since}, change)])

    async def add_version(
        self, workspace: str, name: str, after: int, document: bytes, text: str, by: str | None
    ) -> int:
        """Store the next version after that one, and return its number."""
        while True:
            after, now = after + 1, self._database.now_ms()
            version = FlowVersion(workspace, name, after)
            stored = StoredVersion(_id_of(version), STORED_FORMAT, after, now, document, text, by)
            outcome = await self._database.insert(FLOW_VERSIONS, [to_document(stored)])
            for reason in outcome.refused.values():
                raise WriteRefused(f"MongoDB refused the flow: {reason}")
            if not outcome.duplicates or await self.document(version) == document:
                return after

    async def version(self, version: FlowVersion) -> StoredVersion | None:
        found = await self._database.find(FLOW_VERSIONS, {"_id": _id_of(version)})
        return decode(FLOW_VERSIONS, found[0], StoredVersion) if found else None

    async def document(self, version: FlowVersion) -> bytes | None:
        return (await self.documents([version]))[0]

    async def documents(self, versions: Sequence[FlowVersion]) -> list[bytes | None]:
        ids = list(map(_id_of, versions))
        found = await self._database.find(FLOW_VERSIONS, {"_id": {"$in": ids}}, fields=("document",))
        read = {each["_id"]: data for each in found if isinstance(data := each.get("document"), bytes)}
        return list(map(read.get, ids))

    async def versions(self, newest: FlowVersion, limit: int) -> list[StoredVersion]:
        """That version and those before it, newest first, without their documents and texts."""
        where = {"_id": {"$gt": _id_of(newest._replace(version=0)), "$lte": _id_of(newest)}}
        fields = ("v", "version", "published", "by")
        found = await self._database.find(FLOW_VERSIONS, where, fields=fields, sort=[("_id", -1)], limit=limit)
        return readable(FLOW_VERSIONS, found, StoredVersion)

    async def remove_versions(self, newest: FlowVersion) -> None:
        ids = {"$gt": _id_of(newest._replace(version=0)), "$lte": _id_of(newest)}
        await self._database.delete(FLOW_VERSIONS, [{"_id": ids}])

    async def offer(self, offers: Offers) -> None:
        fields = {name: list(getattr(offers, name)) for name in Offers.__struct_fields__} | {"v": STORED_FORMAT}
        await self._database.update(OFFERS, [Update({"_id": "fleet"}, {"$set": fields}, upsert=True)])

    async def offers(self) -> Offers | None:
        """None until a worker that can run flows has started."""
        found = await self._database.find(OFFERS, {"_id": "fleet"})
        return decode(OFFERS, found[0], Offers) if found else None

    async def count_steps(self, tree: str, steps: int) -> int:
        """Add to the steps of a run and its sub-processes, and return the total. A repeat counts them twice."""
        change = {"$inc": {"steps": steps}, "$set": {"expires": self._database.now_ms() + _TREE_KEPT_MS}}
        while not await self._database.update(FLOW_TREES, [Update({"_id": tree}, change, upsert=True)]):
            pass
        return sum(each["steps"] for each in await self._database.find(FLOW_TREES, {"_id": tree}))
