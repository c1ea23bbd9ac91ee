"""MongoDB's rules for comparing, matching and changing documents, as far as the Database protocol uses them."""

import operator
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import pairwise
from typing import Any

from headrace.store.database import Document, Filter, WriteRefused

Key = tuple[Any, ...]
Test = Callable[[Any], bool]
MISSING: Any = object()

_NULL, _NUMBER, _OBJECT, _ARRAY, _BYTES = 1, 2, 4, 5, 6
_RANKS = {int: _NUMBER, float: _NUMBER, str: 3, bool: 8, datetime: 9}
COMPARISONS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def copy(value: Any) -> Any:
    """A value as it would come back from MongoDB. Raises WriteRefused for one that BSON cannot hold."""
    kind = type(value)
    if kind is str or kind is bytes or kind is bool or kind is float or value is None:
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise WriteRefused("InvalidBSON (code 22)")
        return int(value)
    if isinstance(value, Mapping):
        if any(not isinstance(name, str) or "\0" in name for name in value):
            raise WriteRefused("InvalidBSON (code 22)")
        return {str.__str__(name): copy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, datetime):
        value = value.replace(tzinfo=None) - value.utcoffset() if value.tzinfo else value  # type: ignore[operator]
        return value.replace(microsecond=value.microsecond // 1000 * 1000)
    raise WriteRefused("InvalidBSON (code 22)")


def key(value: Any) -> Key:
    """Equal and ordered as MongoDB has it: by kind first, with 1 equal to 1.0 and not to True."""
    if rank := _RANKS.get(type(value)):
        return rank, value
    if value is None or value is MISSING:
        return _NULL, 0
    if isinstance(value, dict):
        return _OBJECT, tuple((key(item)[0], name, key(item)) for name, item in value.items())
    if isinstance(value, list):
        return _ARRAY, tuple(map(key, value))
    return _BYTES, len(value), value


def reach(value: Any, path: list[str]) -> Iterator[Any]:
    """What a dotted path leads to: several values through an array of objects, MISSING at a dead end."""
    if not path:
        yield value
    elif isinstance(value, dict):
        yield from reach(value.get(path[0], MISSING), path[1:])
    elif not isinstance(value, list):
        yield MISSING
    elif path[0].isdigit():
        yield from reach(value[int(path[0])] if int(path[0]) < len(value) else MISSING, path[1:])
    else:
        for item in value:
            if isinstance(item, dict):
                yield from reach(item, path)


def sort_key(document: Document, name: str, direction: int) -> Key:
    """An array sorts by its least element, or its greatest when descending; an empty one comes before null."""
    keys: list[Key] = []
    for value in reach(document, name.split(".")):
        keys += (map(key, value) if value else [(0,)]) if isinstance(value, list) else [key(value)]
    return (min if direction > 0 else max)(keys, default=key(None))


def operators(condition: Any) -> Mapping[str, Any]:
    """A field's condition, with plain equality written as `$in`."""
    if isinstance(condition, dict) and condition and next(iter(condition)).startswith("$"):
        return condition
    return {"$in": [condition]}


def matcher(where: Filter) -> Test:
    tests: list[Test] = []
    for name, condition in where.items():
        if name in ("$or", "$and"):
            if not condition:
                raise WriteRefused(f"BadValue (code 2): {name} needs at least one branch")
            tests.append(_combine(any if name == "$or" else all, [matcher(branch) for branch in condition]))
        elif name.startswith("$"):
            raise NotImplementedError(f"{name} is not part of the Database protocol")
        else:
            tests += [_field_test(name.split("."), *pair) for pair in operators(condition).items()]
    return tests[0] if len(tests) == 1 else _combine(all, tests)


def _combine(combination: Callable[[Iterator[bool]], bool], tests: list[Test]) -> Test:
    return lambda document: combination(test(document) for test in tests)


def _field_test(path: list[str], name: str, operand: Any) -> Test:
    if name == "$exists":
        return lambda document: any(value is not MISSING for value in reach(document, path)) == bool(operand)
    if name in ("$ne", "$nin"):
        among = _field_test(path, "$in", [operand] if name == "$ne" else operand)
        return lambda document: not among(document)
    accepts: Callable[[Key], bool]
    if name == "$in":
        accepts = set(map(key, operand)).__contains__
    elif name in COMPARISONS:
        bound, compare = key(operand), COMPARISONS[name]
        accepts = lambda found: found[0] == bound[0] and compare(found, bound)  # noqa: E731
    else:
        raise NotImplementedError(f"{name} is not part of the Database protocol")

    def test(document: Document) -> bool:
        for value in (document.get(path[0]),) if len(path) == 1 else reach(document, path):
            if accepts(key(value)) or (type(value) is list and any(accepts(key(item)) for item in value)):
                return True
        return False

    return test


def check_change(change: Mapping[str, Any]) -> None:
    """What MongoDB refuses before it looks at any document."""
    if unknown := change.keys() - {"$set", "$unset", "$inc", "$max", "$min", "$rename", "$setOnInsert"}:
        raise NotImplementedError(f"{min(unknown)} is not part of the Database protocol")
    if not change:
        raise WriteRefused("FailedToParse (code 9): the change is empty")
    if any(key(step)[0] != _NUMBER for step in change.get("$inc", {}).values()):
        raise WriteRefused("TypeMismatch (code 14)")
    names = [name for fields in change.values() for name in fields] + list(change.get("$rename", {}).values())
    paths = sorted(name.split(".") for name in names)
    if any("" in path for path in paths):
        raise WriteRefused("EmptyFieldName (code 56)")
    if any(later[: len(path)] == path for path, later in pairwise(paths)):
        raise WriteRefused("ConflictingUpdateOperators (code 40)")


def changed(document: Document, change: Mapping[str, Any], *, inserting: bool = False) -> Document:
    result: Document = copy(document)
    # New fields are added in the order of their names.
    steps = [(name, verb, operand) for verb, fields in change.items() for name, operand in fields.items()]
    for name, verb, operand in sorted(steps, key=lambda step: step[2] if step[1] == "$rename" else step[0]):
        parent, leaf = _parent(result, name, create=False)
        old = parent.get(leaf, MISSING)
        if verb in ("$unset", "$rename"):
            parent.pop(leaf, None)
            if verb == "$unset" or old is MISSING:
                continue
            name, operand = operand, old
        elif verb == "$setOnInsert" and not inserting:
            continue
        elif old is not MISSING and verb == "$inc":
            if key(old)[0] != _NUMBER:
                raise WriteRefused("TypeMismatch (code 14)")
            operand += old
        elif old is not MISSING and verb in ("$max", "$min"):
            operand = (max if verb == "$max" else min)(old, operand, key=key)
        parent, leaf = _parent(result, name, create=True)
        parent[leaf] = copy(operand)
    if "_id" in document and key(result.get("_id")) != key(document["_id"]):
        raise WriteRefused("ImmutableField (code 66)")
    return result


def upsert_seed(where: Filter) -> Document:
    """The fields that an upsert takes from its filter."""
    fields: Document = {}
    for name, condition in where.items():
        if name == "$and" or (name == "$or" and len(condition) == 1):
            for branch in condition:
                fields |= upsert_seed(branch)
        elif name != "$or" and len(values := operators(condition).get("$in", ())) == 1:
            fields[name] = values[0]
    return fields


def _parent(document: Document, name: str, *, create: bool) -> tuple[Document, str]:
    *path, leaf = name.split(".")
    for step, following in zip(path, [*path, leaf][1:], strict=True):
        child = document.setdefault(step, {}) if create else document.get(step)
        if isinstance(child, list) and following.isdigit():
            raise NotImplementedError("changing an array's element is not part of the Database protocol")
        if not isinstance(child, dict):
            if create:
                raise WriteRefused("PathNotViable (code 28)")
            return {}, leaf
        document = child
    return document, leaf
