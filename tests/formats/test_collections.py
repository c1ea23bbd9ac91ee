"""What each declared collection needs beside its declaration."""

import pytest

from headrace.store.routing import run_of
from headrace.store.schema import COLLECTIONS, LAPSING, MAIL, PER_RUN, RUNS
from tests.formats import fixture


@pytest.mark.parametrize("collection", PER_RUN)
def test_a_fixture_has_documents_of_each_per_run_collection_under_their_runs(collection):
    lines = [line for path in fixture.DIRECTORY.glob("*.jsonl") for line in fixture.read(path)]

    def ids(name):
        return {line["document"]["_id"] for line in lines if line.get("collection") == name}

    assert ids(collection), "add a fixture to tests/formats/generate.py"
    # Mail may come before its run: a signal, or a fork's copied pages.
    early = {"acme/unborn", "acme/queued"} if collection == MAIL else set()
    assert set(map(run_of, ids(collection))) <= ids(RUNS) | early


@pytest.mark.parametrize("collection", LAPSING)
def test_documents_that_lapse_have_the_index_that_retention_names(collection):
    assert ("expires", ("expires",)) in [(index.name, index.keys) for index in COLLECTIONS[collection].indexes]
