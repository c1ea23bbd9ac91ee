"""Limits and locks hold across replicas, kills, freezes and a topic that refuses writes."""

import random
import time

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from headrace.model.topics import ROUTER
from tests.integration.fairness.tenant import APP, PATIENT, UNLIMITED, failure_of, finish, ids, reach, tenants
from tests.support import wait_for

FREE = {"key": "k"}


@pytest.fixture
def tenant(fleet):
    with tenants(fleet) as new_tenant:
        yield new_tenant()


def kill(worker):
    pid = worker.pid
    worker.kill()
    wait_for(lambda: worker.pid != pid, what="the replica to restart")


def test_three_replicas_share_one_bucket_and_release_a_burst_oldest_first(fleet, tenant):
    workers = fleet.start_many(3, APP, partitions=6, **PATIENT)
    wait_for(lambda: all(worker.metric("headrace_lane_partitions", lane="WorkFlow") == 2 for worker in workers))
    tenant.limit(soft="100/d")
    now = round(time.time() * 1000)
    runs = tenant.start_at_times("plain", range(now - 1000, now))
    tenant.wait_count(900, "NOT_STARTED")
    tenant.wait_count(100, "COMPLETED")
    assert all(worker.metric("headrace_runs_accepted_total") for worker in workers)
    first = set(tenant.did("ran"))
    held = [run.id for run in runs if run.id not in first]
    for released in (300, 600, 900):
        tenant.limit(soft=f"{100 + released}/d")
        tenant.wait_count(100 + released, "COMPLETED")
        assert sorted(tenant.did("ran")[100:]) == held[:released]


def test_a_burst_is_kept_while_the_router_topic_refuses_writes(fleet, tenant):
    worker = fleet.start(APP, **PATIENT)
    kafka = fleet.settings.kafka
    admin = AdminClient({"bootstrap.servers": kafka.bootstrap_servers})

    def allow(size):
        entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", kafka.topic_prefix + ROUTER, incremental_configs=[entry])
        admin.incremental_alter_configs([topic])[topic].result()
        wait_for(lambda: admin.describe_configs([topic])[topic].result()["max.message.bytes"].value == str(size))

    allow(20)
    tenant.limit(soft="10/h")
    runs = tenant.start_many("plain", 150)
    tenant.wait_count(140, "NOT_STARTED")
    tenant.limit(soft="unlimited")
    wait_for(lambda: worker.events("resume.not_sent"))
    tenant.wait_count(140, "ENQUEUED")
    tenant.start("other").result(60)
    allow(1_000_000)
    tenant.wait_count(151, "COMPLETED")
    assert sorted(tenant.did("ran"))[:-1] == ids(runs)
    assert tenant.count(attempt=1) == 151


def test_a_killed_holder_is_recovered_and_its_waiters_follow_singly(fleet, tenant):
    worker = fleet.start(APP, restart=True, **UNLIMITED)
    holder = tenant.start("queue", {"key": "k", "gate": tenant.gate()})
    tenant.wait("enter")
    waiters = tenant.start_in_order("queue", 5, FREE)
    tenant.wait_count(5, "WAITING")
    kill(worker)
    tenant.wait("enter", 2, run=holder.id, timeout=120)
    assert [run.describe().attempt for run in waiters] == [1] * 5
    tenant.open()
    finish([holder, *waiters])
    assert tenant.did("exit") == [holder.id, *ids(waiters)]
    assert tenant.most_at_once() == 1


@pytest.mark.slow
def test_a_child_at_its_delivery_cap_frees_its_lock_and_fails_its_parent(fleet, tenant):
    fleet.start(APP, restart=True, delivery__max_attempts=3, **UNLIMITED)
    parent = tenant.start("spawner", [["crasher", {"key": "k", "gate": tenant.gate()}]])
    tenant.wait("enter")
    waiter = tenant.start("queue", FREE)
    reach(waiter, "WAITING")
    tenant.open()
    assert failure_of(parent).code == "MAX_DELIVERIES_EXCEEDED"
    waiter.result(60)
    assert 1 <= len(tenant.did("crash")) <= 3
    assert tenant.entries("crash")[-1]["time"] < tenant.entries("enter", run=waiter.id)[0]["time"]
    tenant.wait_unlocked()


@pytest.mark.slow
def test_a_live_holder_keeps_its_lock_and_a_stale_one_cannot_free_it(fleet, tenant):
    fleet.start_many(2, APP, **UNLIMITED)
    job = {"key": "k", "gate": tenant.gate(), "thread": True}
    holder = tenant.start("queue", job)
    (entered,) = tenant.wait("enter")
    waiter = tenant.start("queue", {"key": "k", "gate": tenant.gate("second")})
    last = tenant.start("queue", FREE)
    tenant.start("queue", job, run_id=holder.id)
    long_enough = entered["time"] + 3 * fleet.settings.delivery.dead_after_seconds
    wait_for(lambda: time.time() > long_enough)
    assert set(tenant.did("enter")) == {holder.id}

    stale = fleet.worker_of(tenant.entries("enter")[-1]["pid"])
    stale.freeze()
    wait_for(lambda: tenant.entries("enter")[-1]["pid"] != stale.pid, 120)
    assert set(tenant.did("enter")) == {holder.id}
    tenant.open()
    holder.result(90)
    tenant.wait("enter", run=waiter.id)
    journal = {"_id": {"$regex": f"^{tenant.name}/{holder.id}/"}}
    recorded = list(tenant.database.journal.find(journal))
    stale.thaw()
    wait_for(lambda: stale.events("run.fenced"))
    tenant.start("queue", {"key": "another"}).result(90)
    assert last.id not in tenant.did("enter")
    assert list(tenant.database.journal.find(journal)) == recorded
    tenant.open("second")
    finish([waiter, last])


@pytest.mark.slow
def test_two_hundred_runs_on_one_key_while_replicas_are_killed(fleet, tenant):
    workers = fleet.start_many(3, APP, restart=True, **UNLIMITED)
    runs = tenant.start_many("queue", 200, FREE)
    for done in (5, 70, 140):
        at_work = tenant.wait("enter", done, timeout=120)[-1]["pid"]
        kill(next((worker for worker in workers if worker.pid == at_work), workers[0]))
    tenant.wait_count(200, "COMPLETED", timeout=180)
    assert sorted(set(tenant.did("exit"))) == ids(runs)
    assert tenant.most_at_once() == 1
    tenant.wait_unlocked()


@pytest.mark.slow
def test_kills_and_cancels_during_a_throttled_flood_leak_no_slots_or_tokens(fleet, tenant):
    workers = fleet.start_many(2, APP, restart=True, **UNLIMITED)
    chance = random.Random(13)
    tenant.limit(soft="40/s")
    runs = []
    for worker in workers:
        runs += tenant.start_many("blocker", 400)
        tenant.wait("enter", len(tenant.did("enter")) + chance.randint(1, 30), timeout=120)
        kill(worker)
        for run in chance.sample(runs, 30):
            run.cancel()
    tenant.wait_count(800, {"$in": ["COMPLETED", "CANCELLED"]}, timeout=180)
    assert 0 < tenant.count("CANCELLED") <= 60
    assert len(set(tenant.did("exit"))) >= 800 - tenant.count("CANCELLED")
    for worker in workers:
        worker.wait_ready()
    wait_for(lambda: fleet.metric("headrace_lane_runs") == fleet.metric("headrace_lane_busy_threads") == 0)

    drawn_at = tenant.database.meters.find_one({"_id": f"soft/{tenant.name}"})
    wait_for(lambda: drawn_at is None or time.time() * 1000 > drawn_at["at"] + 1100)
    burst = tenant.start_many("plain", 40)
    finish(burst)
    assert {run.describe().reason for run in burst} == {None}
