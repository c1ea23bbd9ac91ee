"""The table of transitions is the only writer of heads, and its page and its checker follow it."""

import ast

import pytest

from docs.draw_states import PAGE, redrawn
from headrace.model.runs import Head
from headrace.store import transitions
from tests.simulation.head_changes import rows_describing
from tests.support.processes import ROOT

SOURCE = ROOT / "consumers" / "headrace"
# Each sends to MongoDB what rows have built, and nothing else.
SENDERS = {
    "store/workspace_data.py": [
        "database.delete(RUNS, erased)",
        "database.delete(RUNS, [transitions.ERASE.where(keys=list(ids))])",
    ],
    "store/transition_kinds.py": ["database.update(RUNS, updates)"],
    "store/heads.py": ["self._database.insert(RUNS, to_document(heads))"],
    "store/expiry.py": ["database.delete(RUNS, [marked])"],
}
# How the names of other things that have a status begin.
NOT_HEADS = ("self.status", "span", "visit")


def last_name(node):
    return ast.unparse(node).rpartition(".")[2]


def writes_to_heads(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if writes_a_head(node)]


def writes_a_head(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        return node.attr == "status" and not ast.unparse(node).startswith(NOT_HEADS)
    if not isinstance(node, ast.Call):
        return False
    called, arguments = last_name(node.func), [last_name(each) for each in node.args]
    if called in ("update", "insert", "delete"):
        return arguments[:1] in (["RUNS"], ["'runs'"])
    if called in ("Head", "replace"):
        return any(each.arg == "status" and last_name(each.value) != "UNKNOWN" for each in node.keywords)
    return called == "HeadUpdate" or (called == "setattr" and "'status'" in arguments)


def test_no_other_source_writes_a_status_or_a_head():
    paths = set(SOURCE.rglob("*.py")) - {SOURCE / "store" / "transitions.py"}
    found = {path.relative_to(SOURCE).as_posix(): writes_to_heads(path.read_text()) for path in paths}
    assert found["store/transition_kinds.py"].pop().startswith("HeadUpdate(")
    assert {path: writes for path, writes in found.items() if writes} == SENDERS


@pytest.mark.parametrize(
    "source",
    [
        "head.status = Status.FAILED",
        "run.head.status, head.error = ending",
        "setattr(head, 'status', status)",
        "Head(key=key, status=Status.ENQUEUED)",
        "structs.replace(head, status=status)",
        "database.update(schema.RUNS, [Update(where, change)])",
        "database.insert('runs', documents)",
        "update_heads(database, [HeadUpdate(Update(where, change))])",
    ],
)
def test_a_write_outside_the_table_is_found(source):
    assert len(writes_to_heads(source)) == 1


def test_the_page_of_states_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == redrawn(page), "run `make states`"


def test_rows_write_only_fields_that_a_head_has():
    for name, row in transitions.TABLE.items():
        renames = getattr(row, "renames", {})
        written = {each for part in ("sets", "increments", "unsets") for each in getattr(row, part, ())}
        assert {*written, *renames, *renames.values()} <= set(Head.__struct_fields__), name


def test_an_update_takes_exactly_the_values_that_its_row_names():
    owned = {"keys": ["w/a"], "epoch": 3, "next_epoch": 4}
    update = transitions.YIELD.update(**owned, due=9, size=7)
    assert update.where == {"_id": {"$in": ["w/a"]}, "epoch": 3}
    assert update.change == {"$set": {"status": "ENQUEUED", "epoch": 4, "due": 9, "size": 7}, "$unset": {"owner": ""}}
    with pytest.raises(KeyError, match="due"):
        transitions.YIELD.update(**owned)
    with pytest.raises(TypeError, match="error"):
        transitions.YIELD.update(**owned, due=9, error={})


NEW = {"_id": "w/a", "v": 1, "epoch": 0, "attempt": 1, "mail": 0, "lane": "lane"}
DUE = NEW | {"status": "ENQUEUED", "due": 5}
OWNED = NEW | {"status": "RUNNING", "epoch": 1, "owner": "me"}
DONE = NEW | {"status": "COMPLETED", "epoch": 2, "ended": 9}


@pytest.mark.parametrize(
    ("old", "new", "row"),
    [
        (None, DUE, "ENQUEUE"),
        (DUE, OWNED, "CLAIM"),
        (OWNED, DONE, "FINISH"),
        (DUE, NEW | {"status": "ENQUEUED", "was_due": 5, "sent": {"at": 6}}, "MARK_SENT"),
        (DONE | {"expiring": True}, None, "EXPIRE"),
    ],
)
def test_the_checker_names_the_row_of_a_change(old, new, row):
    assert rows_describing(old, new) == [row]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(None, NEW | {"status": "UNKNOWN"}, id="born undecided"),
        pytest.param(None, NEW | {"status": "ENQUEUED"}, id="born without its due time"),
        pytest.param(None, DUE | {"owner": "me"}, id="born with a field of another status"),
        pytest.param(DUE | {"status": "NOT_STARTED"}, OWNED, id="from the wrong status"),
        pytest.param(DUE, OWNED | {"due": 5}, id="a field is not unset"),
        pytest.param(DUE, OWNED | {"attempt": 2}, id="another field is set"),
        pytest.param(OWNED | {"phase": "last"}, DONE, id="another field is unset"),
        pytest.param(OWNED, DONE | {"epoch": 1}, id="the epoch stays"),
        pytest.param(DONE, None, id="deleted against the guard"),
    ],
)
def test_the_checker_finds_no_row_for_a_wrong_change(old, new):
    assert rows_describing(old, new) == []
