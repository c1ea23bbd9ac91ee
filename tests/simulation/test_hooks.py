"""Hooks under seeded faults, and proof that their checks can fail."""

import pytest

from tests.simulation import hooks
from tests.simulation.faults import Faults
from tests.simulation.test_guarantees import crash_at_every_write
from tests.simulation.violations import Violation
from tests.simulation.world import simulate


def test_seeds():
    assert sum(sum(simulate(seed, situations=[hooks.callbacks]).counts.values()) for seed in range(15)) > 15


def test_a_crash_between_a_page_and_its_hook_would_be_noticed(monkeypatch):
    hooks.with_hooks_stored_late(monkeypatch)
    with pytest.raises(Violation, match="a step had an unknown token"):
        crash_at_every_write(hooks.callbacks)


def test_a_hook_that_is_left_open_would_be_noticed(monkeypatch):
    hooks.with_hooks_left_open(monkeypatch)
    with pytest.raises(Violation, match="outlived its generation"):
        simulate(1, situations=[hooks.callbacks], faults=Faults())
