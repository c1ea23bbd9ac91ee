"""Forms under seeded faults, and proof that their check can fail."""

import pytest

from tests.simulation import forms
from tests.simulation.faults import Faults
from tests.simulation.test_guarantees import crash_at_every_write
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 80), marks=pytest.mark.slow)], ids=str)
def test_seeds(seeds):
    worlds = [simulate(seed, situations=[forms.forms]) for seed in seeds]
    assert any(world.lost_owners for world in worlds)


@pytest.mark.slow
def test_a_crash_before_and_after_every_write():
    crash_at_every_write(forms.forms)


def test_a_second_answer_would_be_noticed(monkeypatch):
    forms.with_every_answer_accepted(monkeypatch)
    with pytest.raises(Violation, match="two answers"):
        simulate(1, situations=[forms.forms], faults=Faults())
