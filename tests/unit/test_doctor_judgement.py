"""The doctor's judgement of given measurements."""

import dataclasses

import pytest
from msgspec.structs import replace

from headrace.doctor import health
from headrace.doctor.bottleneck import drain_seconds, drains, find_bottleneck
from headrace.doctor.facts import BacklogReading, BlockedStep, Fault, Heartbeat, LaneLoad, QuarantineLoad, Sample
from headrace.doctor.mongodb import judge_mongo
from headrace.doctor.stoppages import judge_stoppages
from headrace.doctor.topics import judge_topics
from headrace.model.lag import GroupMember, PartitionLag
from headrace.model.settings import Settings
from headrace.model.sizing import TopicPlan
from headrace.store.deployment import Status
from headrace.store.majority import Majority

MONGO = Status("8.0.0", "replica set", "a", ("a", "b", "c"), 1.0, 0)


def reading(seconds, *lags, lane="WorkFlow", age=9.0, **stored):
    partitions = [PartitionLag(lane, lane, "g", index, 0, lag, lag, 0, "w", age) for index, lag in enumerate(lags)]
    return BacklogReading(seconds, partitions, **stored)


def beats(cores=0.1, delay=0.001, commit=0.005, busy=0, runs=5, slots=1000, lane="WorkFlow", waited=0.0):
    lanes = (LaneLoad(lane, 10, busy, runs, slots),)
    return [
        Heartbeat("w", 1000 * at, "all", "h", 1, cores * at, commit, delay, 0, lanes, cpu_wait_seconds=waited * at)
        for at in range(4)
    ]


def verdict(*workers, lags=(500, 500), **options):
    found = find_bottleneck(Sample(reading(0, *lags, **options), reading(3, *lags, **options), workers))
    return found and (found.name, found.setting, found.replicas_help)


def said(findings):
    return [(each.level, each.check) for each in findings if each.level != "ok" and each.remedy]


THREADS, CPU, MONGODB = ("threads", "threads", True), ("cpu", "replicas", True), ("mongodb", "mongo.uri", False)


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        (beats(), None),
        (beats(busy=10), THREADS),
        (beats(busy=10, commit=0.15), THREADS),
        (beats(busy=6, commit=0.15), THREADS),
        (beats(busy=6, commit=0.9), MONGODB),
        (beats(cores=0.95), CPU),
        (beats(cores=0.95, busy=10), CPU),
        (beats(cores=0.2, delay=0.3, commit=0.9), CPU),
        (beats(cores=0.4, waited=0.55, runs=1000), CPU),
        (beats(cores=0.2, waited=0.2, busy=10), THREADS),
        (beats(commit=0.4, runs=1000), MONGODB),
        (beats(commit=0.9, delay=0.03), MONGODB),
        (beats(runs=1000), ("slots", "max_in_flight", True)),
        (beats(busy=10, lane="WorkFlow-Batch"), None),
        ([replace(beat, unhealthy="its threads are blocked") for beat in beats(busy=10)], None),
    ],
)
def test_what_limits_a_worker(worker, expected):
    assert verdict(worker) == expected


def test_the_router_lane_names_its_own_setting():
    assert verdict(beats(busy=10, lane="WorkFlow-Router"), lane="WorkFlow-Router")[1] == "router_threads"


def test_no_backlog_or_no_worker_means_no_bottleneck():
    assert verdict(beats(busy=10), lags=(0, 0)) is None
    assert verdict(beats(busy=10), age=0.3) is None
    assert verdict() is None


def test_a_partition_is_hot_only_beside_others_and_unless_mongodb_is_slow():
    assert verdict(beats(busy=10), beats(), lags=(900, 3, 0)) == ("hot_partition", "key", False)
    assert verdict(beats(busy=10), lags=(900,)) == THREADS
    assert verdict(beats(busy=10), lags=(9, 0)) == THREADS
    assert verdict(beats(commit=0.5), lags=(900, 0)) == MONGODB


def test_the_largest_limited_queue_decides():
    assert verdict(beats(busy=10), throttled=5000)[0] == "throttling"
    assert verdict(beats(busy=10), throttled=5) == THREADS
    assert verdict(beats(), throttled=5)[0] == "throttling"
    assert verdict(beats(), paused=5000) is None


def test_the_time_to_drain_is_the_slowest_queues_and_counts_due_runs():
    first, last = (
        reading(0, 600, due={"WorkFlow": 500}, throttled=60),
        reading(5, 550, due={"WorkFlow": 450}, throttled=55),
    )
    queues = drains(Sample(first, last))
    assert [(each.backlog, each.shrinking_per_second, each.seconds) for each in queues] == [(1000, 20, 50), (55, 1, 55)]
    assert drain_seconds(queues) == 55
    assert drain_seconds(drains(Sample(first, reading(5, 2000)))) is None
    assert drain_seconds(drains(Sample(replace(first, capped=True), last))) is None
    assert drain_seconds(drains(Sample(reading(0, 0), reading(0, 0)))) == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"topology": "standalone", "members": ()}, [("error", "mongodb")]),
        ({"members": ("a", "b"), "majority": Majority(2, ("a", "b"))}, [("warning", "mongodb")]),
        ({"members": ("a",), "majority": Majority(1, ("a",))}, []),
        ({"majority": Majority(2, ("a", "b", "c"))}, []),
        ({"majority": Majority(2, ("a", "b"), ("c",))}, [("warning", "mongodb")]),
        ({"majority": Majority(2, ("a", "b", "c"), down=("c",))}, [("warning", "mongodb")]),
        ({"majority": Majority(2, ("a", "b", "c"), down=("b", "c"))}, [("error", "mongodb")]),
        ({"majority": Majority(2, ("a", "b", "c"), down=("b", "c"), exact=False)}, [("warning", "mongodb")]),
        ({"majority": Majority(2, ("a", "b", "c"), stalled_seconds=9)}, [("error", "mongodb")]),
        ({"version": "5.0.31"}, [("warning", "mongodb")]),
        ({"version": "6.0.0-rc1"}, []),
        ({"version": "10.0.0"}, []),
        ({"clock_skew_ms": -9000}, [("warning", "clock")]),
    ],
)
def test_mongodb(change, expected):
    assert said(judge_mongo(dataclasses.replace(MONGO, **change))) == expected


@pytest.mark.parametrize(("current", "levels"), [(0, ["error"]), (5, ["error"]), (10, []), (40, ["warning"])])
def test_topic_sizes(current, levels):
    assert said(judge_topics([TopicPlan("WorkFlow", "WorkFlow", current, 10)])) == [(x, "topics") for x in levels]


def test_groups():
    member = GroupMember("w", "h", ())
    assert said(health.judge_groups({"WorkFlow": [member] * 2}, reading(0, 0, 0))) == []
    assert said(health.judge_groups({"WorkFlow": [member] * 3}, reading(0, 0, 0))) == [("warning", "idle_replicas")]
    assert said(health.judge_groups({"WorkFlow": []}, reading(0, 0))) == [("error", "groups")]
    assert said(health.judge_groups({"WorkSheet": []}, reading(0, 0, lane="WorkSheet"))) == []
    assert said(health.judge_groups({"WorkSheet": []}, reading(0, 1, lane="WorkSheet"))) == [("error", "groups")]


def test_lost_old_parked_and_paused_work():
    (partition,) = reading(0, 5).partitions
    assert said(health.judge_backlog(BacklogReading(0, [partition]))) == []
    troubled = BacklogReading(0, [replace(partition, lost=3, oldest_seconds=6 * 86_400)], parked={"w": 1}, paused=2)
    assert [check for _, check in said(health.judge_backlog(troubled))] == [
        "lost_messages",
        "retention",
        "parked",
        "paused",
    ]


def test_a_workers_clock():
    (finding,) = health.judge_workers([replace(beats()[0], clock_skew_ms=5000)], Settings())
    assert "5.0 s behind" in finding.message


def overlong(count):
    return (LaneLoad("WorkFlow", 10, count, count, 1000, 0, (), count, (BlockedStep("charge", "acme", "r", 40),)),)


def blocked_for(seconds):
    return (LaneLoad("WorkFlow", 10, 0, 1, 1000, 1, (BlockedStep("charge", "acme", "order-1", seconds),)),)


@pytest.mark.parametrize(
    ("news", "expected"),
    [
        ({}, []),
        ({"unhealthy": "lane WorkFlow has stopped polling Kafka"}, [("error", "workers")]),
        ({"faults": (Fault("chore", "expiry", "KeyError", 1, 0),)}, []),
        ({"faults": (Fault("chore", "expiry", "KeyError", 2, 1),)}, [("error", "chores")]),
        ({"faults": (Fault("lane", "WorkFlow", "KeyError", 2, 1),)}, [("error", "lanes")]),
        ({"lanes": overlong(4)}, []),
        ({"lanes": overlong(5)}, [("warning", "long_steps")]),
        ({"lanes": blocked_for(1)}, []),
        ({"lanes": blocked_for(60)}, [("warning", "blocked_threads")]),
        ({"quarantine": QuarantineLoad(3, 20, 2, 0)}, []),
        ({"quarantine": QuarantineLoad(3, 500, 2, 0)}, [("warning", "quarantine")]),
        ({"quarantine": QuarantineLoad(3, 20, 0, 2)}, [("error", "quarantine")]),
    ],
)
def test_what_has_stopped_inside_a_worker(news, expected):
    assert said(judge_stoppages([replace(beats()[0], **news)], Settings())) == expected


@pytest.mark.parametrize(
    ("keys", "lacking"),
    [(["", ""], None), (["ab", "ba"], None), (["a", "ab"], None), (["a", ""], 1), (["a", "ba"], 1), (["a", "b"], 2)],
)
def test_workers_that_lack_anothers_first_key_are_counted(keys, lacking):
    beats = [Heartbeat(id="w", expires=0, master_keys=tuple(each)) for each in keys]
    findings = [each.message[:6] for each in health.judge_workers(beats, Settings()) if each.check == "encryption"]
    assert findings == ([f"{lacking} of 2"] if lacking else [])
