"""MongoDB's rules for the filters and orders of flows' row steps, whose values have more types than the store's."""

import operator
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from bson import Binary, Decimal128, Int64, ObjectId

from headrace.store.database import Document, Filter
from headrace.testing.documents import COMPARISONS, MISSING, Key, reach

_NUMBER, _MAP, _LIST = 2, 4, 5
_RANKS = {str: 3, bytes: 6, Binary: 6, ObjectId: 7, bool: 8, datetime: 9} | dict.fromkeys((int, Int64, float), _NUMBER)
_TYPES = {"string": str, "objectId": ObjectId, "int": int, "long": Int64, "binData": Binary, "array": list}


def key(value: Any) -> Key:
    if value is None or value is MISSING:
        return 1, 0
    if type(value) is Decimal128:
        return _NUMBER, value.to_decimal()
    if type(value) is dict:
        return _MAP, tuple((name, key(item)) for name, item in value.items())
    if type(value) is list:
        return _LIST, tuple(map(key, value))
    return (_RANKS[type(value)], value) if type(value) in _RANKS else (10, repr(value))


def matches(row: Document, where: Filter) -> bool:
    return all(_holds(row, name, condition) for name, condition in where.items())


def sort_key(name: str, direction: int, row: Document) -> Key:
    found = (key(each) for each in _values(row, name) if type(each) is not list)
    return (min if direction > 0 else max)(found, default=(0,))


def _values(row: Document, name: str) -> Iterator[Any]:
    for value in reach(row, name.split(".")):
        yield value
        yield from value if type(value) is list else ()


def _holds(row: Document, name: str, condition: Any) -> bool:
    if name in ("$and", "$or", "$nor"):
        each = [matches(row, branch) for branch in condition]
        return all(each) if name == "$and" else any(each) == (name == "$or")
    return all(
        not _holds(row, name, operand)
        if verb == "$not"
        else any(_is(each, verb, operand) for each in _values(row, name))
        for verb, operand in condition.items()
    )


def _is(value: Any, verb: str, operand: Any) -> bool:
    if verb == "$in":
        return key(value) in map(key, operand)
    if verb == "$type":
        return type(value) in map(_TYPES.get, operand)
    if verb == "$regex":
        return type(value) is str and re.search(operand, value) is not None
    compare = operator.eq if verb == "$eq" else COMPARISONS[verb]
    return key(value)[0] == key(operand)[0] and bool(compare(key(value), key(operand)))
