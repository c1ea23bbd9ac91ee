"""Recording every change of a stored head, and finding the rows of the table of transitions that describe it."""

from headrace.store.transition_kinds import Birth, Given, Removal, Transition
from headrace.store.transitions import ERASE, LEAVE_TOMBSTONE, NEXT_EPOCH, TABLE
from headrace.testing.documents import key, matcher
from headrace.testing.memory_collection import MemoryCollection

# What only a row may put on a new head. The other fields say what the run is, and not where it stands.
_STATE = {
    name
    for row in TABLE.values()
    if row is not LEAVE_TOMBSTONE
    for name in (*getattr(row, "sets", ()), *getattr(row, "increments", ()), *getattr(row, "unsets", ()))
} - {"v", "epoch", "attempt", "mail", "lane", "tags"}


class RecordedHeads(MemoryCollection):
    """Keeps each head as it was before and after a write, with None for one that is not stored."""

    def __init__(self):
        super().__init__()
        self.changes = []
        self._updates = []

    def history(self, run):
        return [(old, new) for old, new in self._updates if new["_id"] == run]

    def put(self, document):
        if (old := self.documents.get(key(document["_id"]))) != document:
            self.changes.append((old, document))
            self._updates += [(old, document)] if old else []
        super().put(document)

    def remove(self, document):
        self.changes.append((document, None))
        super().remove(document)

    def edit_unrecorded(self, document):
        super().put(document)


def rows_describing(old, new, is_erased=False):
    """ERASE may take any head, so it counts only if the workspace `is_erased`."""
    if old is None:
        return [name for name, row in TABLE.items() if isinstance(row, Birth) and _is_born(row, new)]
    if new is None:
        removals = {
            name: row for name, row in TABLE.items() if isinstance(row, Removal) and (is_erased or row is not ERASE)
        }
        return [name for name, row in removals.items() if _may_take(row, old)]
    return [name for name, row in TABLE.items() if isinstance(row, Transition) and _leads(row, old, new)]


def _is_born(row, new):
    blank = {name: value for name, value in new.items() if name not in _STATE} | {"epoch": 0, "mail": 0}
    return new["status"] in row.after and new == _with_sets(row, blank, new)


def _leads(row, old, new):
    if old["status"] not in row.before or new["status"] not in (row.after or [old["status"]]):
        return False
    expected = _with_sets(row, old, new) | {"status": new["status"]}
    expected |= {name: old.get(name, 0) + 1 for name in row.increments}
    expected |= {to: expected.pop(name) for name, to in row.renames.items() if name in old}
    return new == {name: value for name, value in expected.items() if name not in row.unsets} and _may_take(row, old)


def _with_sets(row, old, new):
    """`old` after the row's `sets`. What the caller gave is read off `new`."""
    expected = dict(old)
    for name, value in row.sets.items():
        if value is NEXT_EPOCH:
            expected[name] = old[name] + 1
        elif not isinstance(value, Given):
            expected[name] = value
        elif name in new or not value.optional:
            expected[name] = new.get(name)
    return expected


def _may_take(row, old):
    """Whether the head has the row's status, and passes as much of its guard as does not depend on the caller."""
    fixed = {name: condition for name, condition in row.guard.items() if not _has_given(condition)}
    return old["status"] in row.before and matcher(fixed)(old)


def _has_given(condition):
    return isinstance(condition, Given) or (isinstance(condition, dict) and any(map(_has_given, condition.values())))
