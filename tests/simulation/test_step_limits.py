"""Limits on steps under seeded faults, and proof that their checks can fail."""

import pytest

from tests.simulation import step_limits as limits
from tests.simulation.faults import Faults
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 35), marks=pytest.mark.slow)], ids=str)
def test_seeds(seeds):
    worlds = [simulate(seed, situations=[limits.rates, limits.places]) for seed in seeds]
    assert any(world.lost_owners for world in worlds)


@pytest.mark.parametrize(
    ("sabotage", "faults", "complaint"),
    [
        (limits.with_starts_forgotten_early, {}, "the rate was passed"),
        pytest.param(limits.with_the_last_write_winning, {"slow": 0.3}, "was passed", marks=pytest.mark.slow),
        pytest.param(
            limits.with_places_of_the_dead_kept, {"crash": 0.02, "deaths": 5}, "no progress", marks=pytest.mark.slow
        ),
        pytest.param(limits.with_nobody_woken, {}, "no progress", marks=pytest.mark.slow),
    ],
)
def test_a_check_goes_red(monkeypatch, sabotage, faults, complaint):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        [simulate(seed, situations=[limits.rates, limits.places], faults=Faults(**faults)) for seed in range(50)]
