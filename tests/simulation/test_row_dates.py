"""Row dates under seeded faults, and proof that their checks can fail."""

import pytest

from tests.simulation import row_dates
from tests.simulation.faults import Faults
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)], ids=str)
def test_seeds(seeds):
    worlds = [simulate(seed, situations=[row_dates.dates] * 2) for seed in seeds]
    assert any(world.lost_owners for world in worlds)


@pytest.mark.parametrize(
    ("sabotage", "faults", "complaint"),
    [
        (row_dates.with_the_last_event_read_winning, {}, "had been changed"),
        (row_dates.with_dates_written_unchecked, {"slow": 0.3}, "had been changed"),
        (row_dates.with_dates_marked_before_they_are_sent, {"crash": 0.2, "deaths": 5}, "differ"),
    ],
)
def test_a_check_goes_red(monkeypatch, sabotage, faults, complaint):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        [simulate(seed, situations=[row_dates.dates], faults=Faults(**faults)) for seed in range(100)]
