"""Debounce and batches under seeded faults, and proof that their checks can fail."""

import pytest

from tests.simulation import groups
from tests.simulation.faults import Faults
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 400), marks=pytest.mark.slow)], ids=str)
def test_seeds(seeds):
    worlds = [simulate(seed, situations=[groups.batches, groups.bursts]) for seed in seeds]
    assert any(world.lost_owners for world in worlds)


@pytest.mark.parametrize(
    ("sabotage", "faults", "complaint"),
    [
        (groups.with_closings_abandoned, {"crash": 0.2, "deaths": 3}, "no progress"),
        pytest.param(
            groups.with_every_listed_start_taken, {"slow": 0.3, "repeat": 0.5}, "differ", marks=pytest.mark.slow
        ),
        (groups.with_signals_left_at_their_starts, {}, "no progress"),
    ],
)
def test_a_check_goes_red(monkeypatch, sabotage, faults, complaint):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        [simulate(seed, situations=[groups.batches], faults=Faults(**faults)) for seed in range(100)]
