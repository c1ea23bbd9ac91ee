"""Many statements about single documents, rewritten as one that means the same.

MongoDB plans each statement by itself, and that costs more than the change does. One statement for all of them takes
a third to a half of the time. mongos needs the opposite, which `routing.py` sees to.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import bson

from headrace.store.database import Document, Filter, Update
from headrace.store.schema import grouped

_FEWEST, _MOST = 4, 250
# Statements that list this many ids already gain nothing.
_MANY_IDS = 8
_MOST_BYTES = 1_000_000
_SCALARS = (str, int)


def combine_updates(updates: Sequence[Update]) -> list[Update | Document]:
    """The updates that stay as they are, and statements for the rest.

    Combining changes their order, so it is done only if no two are about one document.
    """
    if len(updates) < _FEWEST or any(each.upsert for each in updates) or not _are_disjoint(updates):
        return list(updates)
    combined: list[Update | Document] = []
    for shape, alike in grouped((_shape(update), update) for update in updates).items():
        for first in range(0, len(alike), _MOST):
            part = alike[first : first + _MOST]
            statement = _as_one_update(part) if shape is not None and len(part) >= _FEWEST else None
            combined += [statement] if statement and len(bson.encode(statement)) <= _MOST_BYTES else part
    return combined


def combine_deletes(filters: Sequence[Filter]) -> list[Filter]:
    """Filters that differ only in their ranges of ids become one."""
    if len(filters) < _FEWEST:
        return list(filters)
    combined: list[Filter] = []
    for rest, alike in grouped((_beside_range(where), where) for where in filters).items():
        if rest is None:
            combined += alike
            continue
        shared = {name: value for name, value in alike[0].items() if name != "_id"}
        for first in range(0, len(alike), _MOST):
            combined.append({"$or": [{"_id": where["_id"]} for where in alike[first : first + _MOST]], **shared})
    return combined


def _beside_range(where: Filter) -> str | None:
    is_range = isinstance(ids := where.get("_id"), dict) and "$lt" in ids and "$or" not in where
    return repr([item for item in where.items() if item[0] != "_id"]) if is_range else None


def _ids(where: Filter) -> Sequence[str]:
    ids = where.get("_id")
    if isinstance(ids, str):
        return (ids,)
    return ids["$in"] if isinstance(ids, dict) and ids.keys() == {"$in"} else ()


def _are_disjoint(updates: Sequence[Update]) -> bool:
    lists = [_ids(update.where) for update in updates]
    return all(lists) and len({identity for ids in lists for identity in ids}) == sum(map(len, lists))


def _shape(update: Update) -> Hashable | None:
    """What updates must share to be combined: all but their ids, the values they set and the values they must find."""
    where, change, _, index = update
    sets, unsets = tuple(change.get("$set", ())), tuple(change.get("$unset", ()))
    if index or not sets or len(change) > 1 + bool(unsets) or len(_ids(where)) >= _MANY_IDS:
        return None
    if any("." in name for name in (*where, *sets)):
        return None
    guard = tuple(
        name if type(value) in _SCALARS else (name, repr(value)) for name, value in where.items() if name != "_id"
    )
    return guard, sets, unsets


def _as_one_update(updates: Sequence[Update]) -> Document:
    """A pipeline update that looks up each document's values by the position of its id."""
    each = [update for update in updates for _ in _ids(update.where)]
    ids = [identity for update in updates for identity in _ids(update.where)]
    position = {"$indexOfArray": [{"$literal": ids}, "$_id"]}

    def own(parts: Sequence[Mapping[str, Any]], name: str) -> Document | None:
        values = [part[name] for part in parts]
        same = all(type(value) is type(values[0]) and value == values[0] for value in values)
        return None if same else {"$arrayElemAt": [{"$literal": values}, position]}

    guards, sets = [update.where for update in each], [update.change["$set"] for update in each]
    where: Document = {**guards[0], "_id": {"$in": ids}}
    if differing := {name: value for name in where if name != "_id" and (value := own(guards, name))}:
        where = {name: value for name, value in where.items() if name not in differing}
        where["$expr"] = {"$and": [{"$eq": [f"${name}", value]} for name, value in differing.items()]}
    pipeline: list[Document] = [{"$set": {name: own(sets, name) or {"$literal": sets[0][name]} for name in sets[0]}}]
    if unsets := updates[0].change.get("$unset"):
        pipeline.append({"$unset": list(unsets)})
    return {"q": where, "u": pipeline, "upsert": False, "multi": True, "hint": "_id_"}
