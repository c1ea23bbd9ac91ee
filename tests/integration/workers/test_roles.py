"""The two deployments, and what happens to the Router's topic while its deployment is away."""

import pytest
from confluent_kafka import TopicPartition

from headrace.model.topics import LANES, ROUTER
from tests.integration.workers.rig import NO_DEATHS, PATIENCE
from tests.support import wait_for


def lanes_of(worker):
    return {sample.labels["lane"] for sample in worker.metrics() if sample.name == "headrace_lane_partitions"}


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.slow)])
def test_each_role_serves_its_lanes_and_deleted_resumes_are_counted_and_sent_again(rig, protocol):
    options = {"kafka__group_protocol": protocol, "partitions": 1, **NO_DEATHS}
    consumer = rig.worker("--role", "consumer", ready=False, **options)
    router = rig.worker("--role", "router", **options)
    assert rig.client.start("unhurried").result(PATIENCE) == router.pid
    rig.client.start("brood", 2).result(PATIENCE)
    assert {entry["pid"] for entry in rig.ledger.entries("quick")} == {consumer.pid}
    assert lanes_of(router) | lanes_of(consumer) == set(LANES)
    assert lanes_of(router) == {lane for lane in LANES if lane.endswith("-Router")} == set(LANES) - lanes_of(consumer)

    assert router.terminate() == 0
    runs = rig.client.start_many("unhurried", [None] * 20)
    wait_for(lambda: rig.lag(ROUTER) >= 20)
    assert consumer.terminate() == 0
    assert {run.describe().status for run in runs} == {"ENQUEUED"}
    deleted = rig.lag(ROUTER)
    for answer in rig.admin.delete_records([TopicPartition(rig.topic(ROUTER), 0, rig.ends(ROUTER)[0])]).values():
        answer.result()

    worker = rig.worker(**options)
    assert {run.result(PATIENCE) for run in runs} == {worker.pid}
    assert rig.ledger.count("unhurried") == 21
    wait_for(lambda: worker.metric("headrace_messages_lost_total", lane=ROUTER) == deleted)
    assert worker.events("lane.messages_lost")
