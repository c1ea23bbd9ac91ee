"""MongoDB answers, and a validator makes it refuse a write."""

import json

import pytest

from headrace.model.topics import ROUTER
from tests.integration.workers.rig import PATIENCE
from tests.support import wait_for

CAPPED = "MAX_DELIVERIES_EXCEEDED"


@pytest.fixture
def refusing(shared):
    yield lambda collection, rule: shared.database.command("collMod", collection, validator=rule)
    for collection in {"runs", "journal"} & set(shared.database.list_collection_names()):
        shared.database.command("collMod", collection, validator={})


def explanation(rig, run_id):
    return wait_for(lambda: [entry for entry in rig.events("run.not_stored") if entry["run"] == run_id], PATIENCE)[0]


def test_a_capped_start_that_cannot_be_recorded_is_consumed_with_a_dead_letter(shared, refusing):
    refusing("runs", {"error.code": {"$ne": CAPPED}})
    run = shared.deliver("quick", "unrecorded", 65)
    letter = shared.wait_dead_letter(run_id="unrecorded")
    assert (letter["error_code"], json.loads(letter["value"])["workflow"]) == (CAPPED, "quick")
    assert "ValidationFailure" in explanation(shared, "unrecorded")["reason"]
    shared.wait_drained()
    assert run.describe().status == "UNKNOWN"
    assert shared.client.start("quick", 1).result(PATIENCE) == 1


def test_a_stored_run_whose_cap_cannot_be_recorded_is_parked_and_not_run_again(shared, refusing):
    refusing("runs", {"error.code": {"$ne": CAPPED}})
    run = shared.deliver("killer", "stored", 64)
    assert "ValidationFailure" in explanation(shared, "stored")["reason"]
    assert shared.wait_dead_letter(run_id="stored")["error_code"] == CAPPED
    wait_for(lambda: "MongoDB" in (run.describe().waiting_for or ""))
    shared.wait_drained(ROUTER)
    assert shared.ledger.count("dying", run="stored") == 1


def test_a_run_whose_journal_is_refused_goes_no_further(shared, refusing):
    shared.client.start("quick").result(PATIENCE)
    refusing("journal", {"_id": {"$not": {"$regex": "^default/mute/"}}})
    run = shared.client.start("gated", "g", run_id="mute")
    assert shared.wait_dead_letter(run_id="mute")["error_code"] == "STORE_REFUSED"
    wait_for(lambda: "refused its journal" in (run.describe().waiting_for or ""))
    assert shared.ledger.count("holding", run="mute") == 0
    assert shared.client.start("quick", 1).result(PATIENCE) == 1
