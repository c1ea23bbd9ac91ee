"""Dates from a watched collection to their runs, with real processes."""

from datetime import UTC, datetime, timedelta

import bson

import headrace
from tests.integration.test_watcher import Scene
from tests.support import wait_for


def test_a_backfill_sets_dates_that_follow_edits_and_outlive_their_worker(fleet, tmp_path):
    with Scene(fleet.settings, tmp_path) as scene, headrace.Client(fleet.settings) as client:
        db, deal = scene.db, {"tenant": {"id": "acme"}, "open": True, "due": datetime(2999, 1, 1)}
        # Over one page, and with ids of several types.
        ids = ["soon", "deleted", "closed", bson.ObjectId(), {"a": "$b"}, 1.5, *range(2100)]
        db.deals.insert_many([deal | {"_id": each} for each in ids])
        odd = [{"due": "tomorrow"}, {"due": datetime(2001, 1, 1)}, {"tenant": None}, {"text": "x" * 1_000_000}]
        db.deals.insert_many([deal | each for each in odd])
        worker = fleet.start("tests.apps.reminders:app")
        done = scene.watch("deals", "--workspace-field", "tenant.id", "--backfill").wait_for_log("backfill_done")
        assert (done["rows"], done["skipped"]) == (len(ids) + 2, 2)

        def pending():
            return db.dates.count_documents({"workspace": "acme", "due": {"$exists": True}})

        wait_for(lambda: pending() == len(ids))
        assert not db.runs.count_documents({})

        db.deals.delete_one({"_id": "deleted"})
        db.deals.update_one({"_id": "closed"}, {"$set": {"open": False}})
        wait_for(lambda: pending() == len(ids) - 2)
        assert worker.terminate() == 0
        db.deals.update_one({"_id": "soon"}, {"$set": {"due": datetime.now(UTC) + timedelta(days=3, seconds=2)}})
        fleet.start("tests.apps.reminders:app")
        head = wait_for(lambda: db.runs.find_one({"workflow": "remind"}))
        assert client.run(head["run_id"], workspace="acme").result(60) == "soon"
        wait_for(lambda: pending() == len(ids) - 3 and db.runs.count_documents({"workflow": "edited"}) == 3)
        assert db.runs.count_documents({}) == 4
