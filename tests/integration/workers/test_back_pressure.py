"""A full lane leaves its backlog in Kafka."""

import json
from secrets import token_hex

import pytest

from tests.integration.workers.rig import NO_DEATHS, PATIENCE, once_each
from tests.support import wait_for
from tests.support.proxy import KafkaProxy

BACKLOG = 300


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.slow)])
def test_lag_is_true_a_new_replica_finds_work_and_the_first_drains_it_all(rig, protocol):
    ledger, options = rig.ledger, {"kafka__group_protocol": protocol, "drain_seconds": 0, **NO_DEATHS}
    first = rig.worker(**options)
    runs = rig.client.start_many("only_holds", ["g"] * BACKLOG)
    ledger.wait("holding", 10)
    wait_for(lambda: rig.lag() + rig.count() == BACKLOG)
    assert rig.count() <= 20

    second = rig.worker(**options)
    ledger.wait("holding", 10, pid=second.pid, timeout=PATIENCE)
    assert second.terminate() == 0
    handed_back = {entry["run"] for entry in ledger.entries("holding", pid=second.pid)}

    ledger.open_gate("g")
    rig.wait_completed(BACKLOG)
    rig.wait_drained()
    assert rig.executions("let_go") == once_each(runs)
    assert {run for run, count in rig.executions("holding").items() if count > 1} == handed_back
    assert first.alive


class CountingProxy(KafkaProxy):
    fetched = 0

    async def _read_reply(self, reader):
        reply = await super()._read_reply(reader)
        self.fetched += len(reply)
        return reply


@pytest.mark.slow
def test_a_backlog_of_slow_steps_is_fetched_about_once(rig):
    inputs = [{"seconds": 0.02, "padding": token_hex(4000)} for _ in range(2000)]
    with CountingProxy(rig.settings) as proxy:
        rig.worker(threads=4, kafka__bootstrap_servers=proxy.address, **NO_DEATHS)
        before = proxy.fetched
        runs = rig.client.start_many("napping", inputs)
        rig.wait_completed(len(runs))
        assert 1 <= (proxy.fetched - before) / len(json.dumps(inputs)) < 1.5
    assert rig.executions("napped") == once_each(runs)
