"""How requests are reshaped for mongos. These need no cluster."""

import pytest

from headrace.store.journal import page_id
from headrace.store.routing import aimed, waves
from headrace.store.schema import under


@pytest.mark.parametrize(
    ("ids", "runs"),
    [
        ("w/a/signal:x/y", "w/a"),
        ({"$in": ["w/a/1", "w/b/1", "w/a/2"]}, {"$in": ["w/a", "w/b"]}),
        (under("w/a"), "w/a"),
        ({"$gte": page_id("w/a", 1), "$lt": page_id("w/a", 9)}, "w/a"),
        (under("w"), None),
        ({"$gt": "w/a/1"}, None),
        ({"$gt": "w/a/1", "$lt": "w/b/1"}, None),
    ],
)
def test_a_filter_names_a_run_only_if_its_ids_imply_it(ids, runs):
    assert aimed({"_id": ids}).get("run") == runs


def test_statements_on_one_document_stay_in_order():
    filters = [{"_id": {"$in": ["a", "b", "a"]}}, {"_id": "c"}, {"_id": "b"}, {"owner": "x"}, {"_id": "d"}]
    made = list(waves([{"q": where, "u": {}, "multi": True} for where in filters], by_run=False))
    assert [[(each["q"].get("_id"), each["multi"]) for each in wave] for wave in made] == [
        [("a", False), ("b", False), ("c", False)],
        [("b", False)],
        [(None, True)],
        [("d", False)],
    ]


def test_the_journals_of_many_runs_are_deleted_in_one_request():
    (wave,) = waves([{"q": {"_id": under(key)}, "limit": 0} for key in ("w/a", "w/b")], by_run=True)
    assert [(each["q"]["run"], each["limit"]) for each in wave] == [("w/a", 0), ("w/b", 0)]
