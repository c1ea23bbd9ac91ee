"""One collection in memory, with the look-ups that keep thousands of runs quick."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable

from headrace.store.database import Document, Filter, Index, WriteRefused
from headrace.testing.documents import COMPARISONS, Key, key, matcher, operators


class MemoryCollection:
    def __init__(self) -> None:
        self.documents: dict[Key, Document] = {}
        self._sorted_ids: list[Key] = []
        self._indexes: dict[str, Index] = {}
        # The ids that have each partial index's field. Dicts keep their order, so a seed replays.
        self._having: dict[str, dict[Key, None]] = {}

    def add_index(self, index: Index) -> None:
        self._indexes[index.name] = index
        if index.only_with:
            has = matcher({index.only_with: {"$exists": True}})
            self._having[index.only_with] = {id: None for id, found in self.documents.items() if has(found)}

    def put(self, document: Document) -> None:
        id = key(document["_id"])
        if id not in self.documents:
            insort(self._sorted_ids, id)
        self.documents[id] = document
        for name, ids in self._having.items():
            if matcher({name: {"$exists": True}})(document) if "." in name else name in document:
                ids[id] = None
            else:
                ids.pop(id, None)

    def remove(self, document: Document) -> None:
        id = key(document["_id"])
        del self.documents[id]
        del self._sorted_ids[bisect_left(self._sorted_ids, id)]
        for ids in self._having.values():
            ids.pop(id, None)

    def index(self, name: str | None, where: Filter) -> Index | None:
        if name is None or name == "_id_":
            return None
        index = self._indexes.get(name)
        if index is None:
            raise WriteRefused(f"BadValue (code 2): there is no index `{name}`")
        if index.only_with and not _requires(where, index.only_with):
            raise WriteRefused(f"the index `{name}` holds only documents with `{index.only_with}`; the filter does not")
        return index

    def partial_index(self, where: Filter) -> Index | None:
        """One that holds every document that can match."""
        fitting = (each for each in self._indexes.values() if each.only_with and _requires(where, each.only_with))
        return next(fitting, None)

    def select(self, where: Filter, index: Index | None = None) -> list[Document]:
        """The stored documents themselves: callers copy what they hand out."""
        if where.keys() == {"$or"} and len(where["$or"]) > 1 and all("_id" in branch for branch in where["$or"]):
            # Each branch is tested against its own few documents alone.
            found = {key(document["_id"]): document for branch in where["$or"] for document in self.select(branch)}
            return [found[id] for id in sorted(found)]
        ids: Iterable[Key] | None = self._by_id(where)
        if index and index.only_with and (ids is None or "$in" not in operators(where.get("_id", {"$ne": None}))):
            ids = self._having[index.only_with]
        documents = self.documents.values() if ids is None else map(self.documents.__getitem__, ids)
        return list(filter(matcher(where), documents))

    def _by_id(self, where: Filter) -> list[Key] | None:
        """The ids that can match, in order, or None if the filter does not narrow them."""
        if "_id" in where:
            condition = operators(where["_id"])
            if "$in" in condition:
                return sorted({id for id in map(key, condition["$in"]) if id in self.documents})
            start, stop = 0, len(self._sorted_ids)
            for name, bound in condition.items():
                if name in ("$gt", "$gte"):
                    start = bisect_left(self._sorted_ids, key(bound))
                elif name in ("$lt", "$lte"):
                    stop = bisect_right(self._sorted_ids, key(bound))
            return self._sorted_ids[start:stop]
        if where.get("$or"):
            branches = [self._by_id(branch) for branch in where["$or"]]
            if None not in branches:
                return sorted({id for ids in branches for id in ids or ()})
        return next((ids for branch in where.get("$and", ()) if (ids := self._by_id(branch)) is not None), None)


def _requires(where: Filter, name: str) -> bool:
    """Whether only documents that have the field can match."""
    if any(_requires(branch, name) for branch in where.get("$and", ())):
        return True
    if "$or" in where and all(_requires(branch, name) for branch in where["$or"]):
        return True
    return name in where and any(
        (verb == "$exists" and operand)
        or (verb == "$in" and None not in operand)
        or (verb == "$ne" and operand is None)
        or (verb in COMPARISONS and operand is not None)
        for verb, operand in operators(where[name]).items()
    )
