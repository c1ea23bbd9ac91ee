"""Kafka or MongoDB is unreachable when a worker starts, and again in the middle of its runs."""

import time

import pytest

from tests.integration.workers.rig import NO_DEATHS, failure_of, once_each
from tests.support import wait_for


@pytest.mark.parametrize("service", ["kafka", "mongodb"])
def test_an_outage_is_one_line_and_costs_nothing(rig, request, service):
    proxy = request.getfixturevalue("kafka_proxy" if service == "kafka" else "mongo_proxy")
    ledger, complaint = rig.ledger, f"{service}_unavailable"
    proxy.cut()
    through = {
        "kafka__bootstrap_servers": proxy.settings.kafka.bootstrap_servers,
        "mongo__uri": proxy.settings.mongo.uri,
    }
    worker = rig.worker(ready=False, **through, **(NO_DEATHS if service == "kafka" else {}))
    wait_for(lambda: worker.events(complaint))
    assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
    proxy.restore()
    worker.wait_ready()
    at_start = len(worker.events(complaint))
    assert at_start == 1

    runs = [*rig.client.start_many("gated", ["g"] * 5)]
    ledger.wait("holding", 5)
    proxy.cut()
    cut_at = time.monotonic()
    ledger.open_gate("g")
    arrivals = rig.client.start_many("quick", range(20))

    def outlasted_the_heartbeat():
        assert worker.get("/healthz")[0] == 200
        late = time.monotonic() - cut_at > 1.5 * rig.settings.delivery.dead_after_seconds
        return late and len(worker.events(complaint)) > at_start

    wait_for(outlasted_the_heartbeat, interval=0.2)
    assert rig.lag() >= 20
    # With no MongoDB a result cannot be recorded, so nothing that depends on it may start.
    assert service == "kafka" or ledger.count("after") == 0
    proxy.restore()

    rig.wait_completed(25)
    assert rig.executions("holding") == rig.executions("after") == once_each(runs)
    assert rig.executions("quick") == once_each(arrivals)
    assert len(worker.events(complaint)) == at_start + 1
    assert not worker.events("worker.recovered") and not rig.dead_letters()
    assert worker.alive and "Traceback" not in worker.log


@pytest.mark.slow
def test_replicas_do_not_declare_each_other_dead_after_mongodb_returns(rig, mongo_proxy):
    workers = rig.workers(2, mongo__uri=mongo_proxy.settings.mongo.uri, delivery__dead_after_seconds=5)
    rig.wait_shared(workers, 2)
    runs = rig.client.start_many("gated_async", ["g"] * 30)
    assert len({entry["pid"] for entry in rig.ledger.wait("holding", 30)}) == 2

    def beats_are_past(time_ms):
        return rig.database.workers.count_documents({"expires": {"$gt": time_ms}}) == 2

    mongo_proxy.stall()
    capped = rig.deliver("quick", "capped", 65)
    wait_for(lambda: not rig.database.workers.count_documents({"expires": {"$gt": time.time() * 1000 - 3000}}))
    assert not rig.dead_letters()
    mongo_proxy.restore()
    judged_by = time.time() * 1000 + 13_000
    wait_for(lambda: beats_are_past(judged_by), interval=0.5)

    assert {run.describe().attempt for run in runs} == {1}
    rig.ledger.open_gate("g")
    rig.wait_completed(30)
    assert rig.executions("holding") == once_each(runs)
    assert failure_of(capped).code == "MAX_DELIVERIES_EXCEEDED"
