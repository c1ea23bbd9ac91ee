"""Flows under seeded faults, and proof that their check can fail."""

import pytest

from tests.simulation import flows
from tests.simulation.faults import Faults
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)], ids=str)
def test_seeds(seeds):
    worlds = [simulate(seed, situations=[flows.flows]) for seed in seeds]
    assert any(world.lost_owners for world in worlds)


def test_the_check_goes_red(monkeypatch):
    flows.with_publishes_unnoticed(monkeypatch)
    with pytest.raises(Violation, match="not in force"):
        [simulate(seed, situations=[flows.flows], faults=Faults()) for seed in range(20)]
