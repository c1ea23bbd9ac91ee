"""Each lane keeps a reserve, serves workspaces in turn, and sends slow workflows to the Router."""

import pytest

from headrace.model.topics import BATCH, BUTTON, MAIN, PROCESS, ROUTER
from tests.integration.fairness.tenant import finish
from tests.support import wait_for

# Of ten threads.
SHARE = 8


def lanes_used(tenant, event="enter"):
    return [entry["thread"].removeprefix("headrace-step-") for entry in tenant.entries(event)]


def start_on(tenant, lane, workflow, input):
    if lane == PROCESS:
        return tenant.start("spawner", [[workflow, input]])
    if lane == ROUTER:
        tenant.switch(workflow, slow=True)
    return tenant.start(workflow, input, lane={BUTTON: "button", BATCH: "batch"}.get(lane, "main"))


@pytest.mark.parametrize("lane", [MAIN, PROCESS, BUTTON, BATCH, ROUTER])
def test_a_workspace_with_blocking_steps_leaves_a_reserve(new_tenant, lane):
    greedy, quiet = new_tenant(), new_tenant()
    run = start_on(greedy, lane, "fan_out", [greedy.gate()] * 30)
    greedy.wait("enter", SHARE)
    start_on(quiet, lane, "blocker", None).result(60)
    assert lanes_used(quiet) == [lane]
    assert lanes_used(greedy) == [lane] * SHARE
    greedy.open()
    run.result(60)
    assert len(greedy.did("exit")) == 30


def test_a_freed_thread_goes_to_each_workspace_in_turn(new_tenant):
    first, second, late = new_tenant(), new_tenant(), new_tenant()
    runs = [first.start("fan_out", [first.gate()] * 7)]
    first.wait("enter", 7)
    runs.append(second.start("fan_out", [*[second.gate("two")] * 2, *[second.gate()] * 50]))
    second.wait("enter", 3)
    latecomer = late.start("announcer")
    late.wait("queued")
    second.open("two")
    latecomer.result(60)
    assert len(second.did("enter")) <= 5
    first.open()
    second.open()
    finish(runs)


def test_runs_over_a_workspaces_share_go_to_the_router_without_a_storm_of_resumes(new_tenant):
    greedy, quiet = new_tenant(), new_tenant()
    fleet = greedy.fleet
    redirected_before = fleet.metric("headrace_runs_redirected_total", reason="lane-share")
    runs = greedy.start_many("long_blocker", 400, greedy.gate())
    greedy.wait_count(400)
    greedy.wait("enter", 2 * SHARE)
    wait_for(lambda: greedy.count(bounced=True) > 0, what="resumes to be passed over and taken back")
    wait_for(lambda: greedy.count(**{"sent.at": {"$gte": 0}}) <= 100, what="the unread resumes to be few")
    for lane in (MAIN, ROUTER):
        start_on(quiet, lane, "blocker", None).result(60)
        assert greedy.count(**{"sent.at": {"$gte": 0}}) <= 100
    assert sorted(lanes_used(greedy)) == [MAIN] * SHARE + [ROUTER] * SHARE
    assert fleet.metric("headrace_runs_redirected_total", reason="lane-share") == redirected_before + 400 - SHARE
    assert {reason for _, reason in greedy.redirects()} == {"lane-share"}
    greedy.open()
    greedy.wait_count(400, "COMPLETED", timeout=180)
    assert sorted(greedy.did("exit")) == [run.id for run in runs]
    assert greedy.count(attempt=1) == 400


def test_a_slow_workflow_stays_on_the_router_and_so_do_slow_children(tenant):
    run = tenant.start("slow_napper")
    finish([run, tenant.start("spawner", [["slow_napper", None]])])
    assert lanes_used(tenant) == [ROUTER] * 4
    assert {reason for _, reason in tenant.redirects()} == {"slow-workflow"}


def test_an_operator_overrides_what_the_author_said_about_slowness(tenant):
    tenant.switch("napper", slow=True)
    tenant.switch("slow_napper", slow=False)
    tenant.start("napper").result(60)
    tenant.start("slow_napper").result(60)
    assert lanes_used(tenant)[:3] == [ROUTER, ROUTER, MAIN]
    assert lanes_used(tenant)[3] != ROUTER


def test_a_throttled_run_is_back_on_its_own_lane_after_its_first_wait(tenant):
    tenant.limit(soft="1/h")
    tenant.start("plain").result(60)
    run = tenant.start("waker")
    tenant.wait_count(1, "NOT_STARTED")
    tenant.limit(soft="2/h")
    tenant.wait_count(1, "WAITING")
    run.signal("go")
    run.result(60)
    assert lanes_used(tenant) == [ROUTER, PROCESS]
