"""Soft and hard limits, on a running worker."""

import threading
import time

from headrace.model.controls import FOREVER
from tests.integration.fairness.tenant import failure_of, finish, ids, reach
from tests.support import wait_for

HOUR_MS = 3_600_000


def this_hour_ms():
    now = round(time.time() * 1000)
    return now - now % HOUR_MS


def test_past_the_soft_limit_runs_are_held_and_go_through_the_router_with_no_new_traffic(tenant):
    held_before = tenant.fleet.metric("headrace_runs_throttled_total", limit="soft")
    tenant.limit(soft="3/h")
    runs = tenant.start_in_order("plain", 9)
    tenant.wait_count(6, "NOT_STARTED")
    finish(runs[:3])
    assert sorted(tenant.did("ran")) == ids(runs[:3])
    assert "soft limit" in runs[3].describe().waiting_for
    assert tenant.fleet.metric("headrace_runs_throttled_total", limit="soft") == held_before + 6

    tenant.limit(soft="5/h")
    finish(runs[3:5])
    assert tenant.count("NOT_STARTED") == 4

    tenant.limit(soft="2/s")
    finish(runs)
    assert sorted(tenant.did("ran")) == ids(runs)
    assert set(tenant.redirects()) == {(run.id, "soft-limit") for run in runs[3:]}
    assert tenant.did("ran").index(runs[5].id) < tenant.did("ran").index(runs[8].id)


def test_past_the_hard_limit_a_run_fails_and_its_retry_is_free(tenant):
    failed_before = tenant.fleet.metric("headrace_runs_throttled_total", limit="hard")
    tenant.limit(hard="2/h")
    runs = tenant.start_at_times("plain", [this_hour_ms()] * 3)
    tenant.wait_count(2, "COMPLETED")
    tenant.wait_count(1, "FAILED")
    (refused,) = [run for run in runs if run.describe().status == "FAILED"]
    failure = failure_of(refused)
    assert (failure.code, failure.message) == ("THROTTLE_LIMIT_REACHED", "Throttle limit reached")
    assert refused.id not in tenant.did("ran")
    assert tenant.fleet.metric("headrace_runs_throttled_total", limit="hard") == failed_before + 1
    refused.retry()
    refused.result(60)
    assert sorted(tenant.did("ran")) == ids(runs)


def test_a_backlog_of_three_hours_within_the_hard_limit_drains_with_no_failure(tenant):
    tenant.limit(hard="50/h")
    hour = this_hour_ms()
    times = [hour - hours * HOUR_MS + number * 70_000 for hours in (3, 2, 1) for number in range(50)]
    runs = tenant.start_at_times("plain", times)
    tenant.wait_count(150, "COMPLETED")
    assert sorted(tenant.did("ran")) == ids(runs)
    (one_too_many,) = tenant.start_at_times("plain", [hour - 2 * HOUR_MS])
    assert failure_of(one_too_many).code == "THROTTLE_LIMIT_REACHED"


def test_manual_runs_pass_the_soft_limit_but_not_the_hard_one_and_take_no_tokens(tenant):
    tenant.limit(soft="1/h", hard="5/d")
    first, held = tenant.start_in_order("plain", 2)
    reach(held, "NOT_STARTED")
    finish([first, *tenant.start_many("plain", 3, lane="button")])
    assert failure_of(tenant.start("plain", lane="button")).code == "THROTTLE_LIMIT_REACHED"
    assert held.id not in tenant.did("ran")
    tenant.limit(soft="2/h")
    held.result(60)


def test_batch_starts_are_held_and_never_failed(tenant):
    tenant.limit(soft="2/h", hard="1/d")
    runs = tenant.start_many("plain", 8, lane="batch")
    tenant.wait_count(6, "NOT_STARTED")
    tenant.limit(soft="unlimited")
    finish(runs)
    tenant.start("plain").result(60)
    assert len(tenant.did("ran")) == 9


def test_duplicates_children_and_resumes_are_not_charged(tenant):
    tenant.limit(soft="2/h", hard="2/d")
    children = [["napper", None], ["plain", None], ["plain", None]]
    parent = tenant.start("spawner", children, key="one")
    for _ in range(3):
        tenant.start("spawner", children, run_id=parent.id, key="one")
    parent.result(60)
    tenant.start("spawner", children, run_id=parent.id, key="one")
    tenant.start("plain", key="one").result(60)
    assert len(tenant.did("ran")) == 3
    assert failure_of(tenant.start("plain")).code == "THROTTLE_LIMIT_REACHED"


def test_a_workflows_own_rate_holds_only_it_and_only_in_that_workspace(tenant, new_tenant):
    runs = tenant.start_in_order("rated", 4)
    tenant.wait_count(2, "NOT_STARTED")
    finish([*runs[:2], tenant.start("plain"), tenant.start("rated", lane="button"), new_tenant().start("rated")])
    assert [run.describe().reason for run in runs[2:]] == ["workflow-rate"] * 2
    assert not set(ids(runs[2:])) & set(tenant.did("ran"))


def test_new_runs_do_not_overtake_held_ones_and_later_use_the_main_lane_again(tenant):
    tenant.limit(soft="1/h")
    first, *held = tenant.start_in_order("plain", 4)
    tenant.wait_count(3, "NOT_STARTED")
    first.result(60)
    for tokens, oldest in enumerate(held, start=2):
        # The newcomer races the release for the one new token.
        tenant.database.controls.update_one(
            {"_id": f"limits/{tenant.name}"}, {"$set": {"soft": f"{tokens}/h", "changed": round(time.time() * 1000)}}
        )
        newcomers = tenant.start_in_order("plain", 10)
        oldest.result(60)
        reach(newcomers[-1], "NOT_STARTED")
    assert tenant.did("ran") == [first.id, *ids(held)]
    tenant.limit(soft="1000/s")
    tenant.wait_count(34, "COMPLETED")
    later = tenant.start("plain")
    later.result(60)
    assert later.id not in dict(tenant.redirects())


def test_steady_traffic_returns_to_the_main_lane(tenant):
    tenant.switch("spawner", paused_until=FOREVER)
    reach(tenant.start("spawner", []), "NOT_STARTED")
    stop = threading.Event()

    def send():
        while not stop.wait(0.002):
            tenant.start("spawner", [])

    sender = threading.Thread(target=send)
    sender.start()
    try:
        tenant.switch("spawner", paused_until=1)
        wait_for(lambda: tenant.count("COMPLETED", reason=None) > 20, 30, what="runs that were never held")
    finally:
        stop.set()
        sender.join()
    tenant.wait_count(0, "NOT_STARTED")


def test_a_workspaces_tokens_go_to_its_workflows_in_turn(tenant):
    tenant.limit(soft="1/h")
    tenant.start("plain").result(60)
    many, few = tenant.start_in_order("plain", 20), tenant.start_in_order("other", 3)
    tenant.wait_count(23, "NOT_STARTED")
    tenant.limit(soft="7/h")
    finish([*many[:3], *few])
    assert tenant.count("NOT_STARTED") == 17


def test_a_flood_past_both_limits_holds_up_nobody_else(new_tenant):
    flooding, slightly_over, within = new_tenant(), new_tenant(), new_tenant()
    flooding.limit(soft="1/s", hard="400/h")
    slightly_over.limit(soft="5/s")
    within.limit(soft="100/min")
    flooding.start_at_times("plain", [this_hour_ms()] * 600)
    others = [*slightly_over.start_many("plain", 12), *within.start_many("plain", 5)]
    finish(others)
    flooding.wait_count(200, "FAILED", **{"error.message": "Throttle limit reached"})
    assert flooding.count("NOT_STARTED") > 300
    assert not within.redirects()
    flooding.switch("plain", disabled=True)


def test_a_signal_that_overtakes_a_held_start_is_kept_and_delivered_once(tenant):
    tenant.limit(soft="1/h")
    tenant.start("plain").result(60)
    run = tenant.run("late")
    run.signal("go", 1, id="once")
    tenant.start("listener", run_id="late")
    run.signal("go", 1, id="once")
    assert "soft limit" in reach(run, "NOT_STARTED").waiting_for
    tenant.limit(soft="2/h")
    assert run.result(60) == [1]
    assert tenant.did("heard") == ["late"]


def test_a_pause_holds_every_lane_until_it_lapses_and_spares_other_workflows(tenant):
    tenant.switch("plain", paused_until=FOREVER)
    runs = [tenant.start("plain", lane=lane) for lane in ("main", "button", "batch")]
    tenant.wait_count(3, "NOT_STARTED")
    spared = tenant.start("other")
    spared.result(60)
    assert tenant.did("ran") == [spared.id]
    until = time.time() + 1.5
    tenant.switch("plain", paused_until=round(until * 1000))
    finish(runs)
    assert all(entry["time"] > until - 0.1 for entry in tenant.entries("ran")[1:])
    assert set(tenant.redirects()) == {(run.id, "paused") for run in runs}


def test_a_disabled_workflow_cancels_new_runs_free_of_charge_and_keeps_its_held_ones(tenant):
    tenant.limit(soft="1/h")
    first, held = tenant.start_in_order("plain", 2)
    reach(held, "NOT_STARTED")
    tenant.switch("plain", disabled=True)
    tenant.limit(soft="3/h")
    refused = tenant.start("plain")
    assert failure_of(refused).code == "WORKFLOW_DISABLED"
    other = tenant.start("other")
    finish([first, other])
    assert (refused.describe().status, held.describe().status) == ("CANCELLED", "NOT_STARTED")
    tenant.switch("plain", disabled=False)
    held.result(60)
    assert sorted(tenant.did("ran")) == ids([first, held, other])
