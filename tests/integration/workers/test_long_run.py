"""A run that executes step after step, on a lane with one slot."""

from collections import Counter

from tests.integration.workers.rig import NO_DEATHS, PATIENCE


def test_it_yields_to_a_newcomer_and_repeats_no_step(rig):
    rig.worker(max_in_flight=1, **NO_DEATHS)
    long = rig.client.start("marathon", "finish")
    rig.ledger.wait("lap")
    assert rig.client.start("quick", 1).result(PATIENCE) == 1
    assert not long.describe().status.finished
    rig.ledger.open_gate("finish")
    long.result(PATIENCE)
    assert set(Counter(entry["key"] for entry in rig.ledger.entries("lap")).values()) == {1}
