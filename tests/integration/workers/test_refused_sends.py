"""Kafka will not take what is sent to it, for a while."""

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from headrace.model.topics import ROUTER
from tests.integration.workers.rig import once_each
from tests.support import wait_for


def limit_router_records(rig, size):
    entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", rig.topic(ROUTER), incremental_configs=[entry])
    rig.admin.incremental_alter_configs([resource])[resource].result()
    wait_for(lambda: rig.admin.describe_configs([resource])[resource].result()[entry.name].value == str(size))


def test_runs_for_a_router_that_refuses_writes_wait_in_mongodb(shared):
    limit_router_records(shared, 20)
    runs = shared.client.start_many("unhurried", [None] * 40, workspace="acme")
    wait_for(lambda: shared.events("resume.not_sent"))
    shared.wait_drained()
    assert shared.count(workflow="unhurried", status="ENQUEUED") == 40
    limit_router_records(shared, 1_048_588)
    shared.wait_completed(40, workflow="unhurried")
    assert shared.executions("unhurried") == once_each(runs)
    assert not shared.dead_letters()


def test_a_client_whose_queue_is_full_waits_and_loses_nothing(shared):
    client = shared.connect(kafka__options={"queue.buffering.max.messages": 10})
    runs = client.start_many("quick", range(200))
    shared.wait_completed(200, workflow="quick")
    assert shared.executions("quick") == once_each(runs)
