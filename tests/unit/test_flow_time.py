"""The share of the event loop that one workspace's costly flows get."""

import heapq
from itertools import count

import pytest

from headrace.fleet.runs.flow_time import FlowTime


class Loop:
    """Runs that each decide again as soon as they are let."""

    def __init__(self):
        self.now = self.cpu = 0.0
        self.timers, self.order, self.turns = [], count(), []
        self.time = FlowTime(self, lambda: self.now, lambda: self.cpu)

    def later(self, seconds, callback):
        heapq.heappush(self.timers, (self.now + seconds + 1e-9, next(self.order), callback))

    def add(self, workspace, name, seconds, cpu_seconds):
        def advance():
            if not self.time.holds(workspace, advance):
                mark = self.time.mark()
                self.now, self.cpu = self.now + seconds, self.cpu + cpu_seconds
                self.time.charge(workspace, mark)
                self.turns.append(name)
                self.later(0.001, advance)

        self.later(0, advance)

    def run(self, seconds):
        while self.now < seconds:
            at, _, callback = heapq.heappop(self.timers)
            self.now = max(self.now, at)
            callback()


def test_costly_runs_share_a_quarter_in_turn_and_hold_no_other_workspace():
    loop = Loop()
    for name in "abcd":
        loop.add("costly", name, 0.01, 0.01)
    loop.run(20)
    assert [loop.turns.count(name) for name in "abcd"] == [pytest.approx(126, abs=1)] * 4
    assert [loop.time.holds(each, list) for each in ("costly", "quiet")] == [True, False]


@pytest.mark.parametrize("seconds", [0.0009, 0.009], ids=["quick", "waiting for a core"])
def test_a_cheap_run_is_never_held(seconds):
    loop = Loop()
    loop.add("acme", "a", seconds, 0.0009)
    loop.run(5)
    assert len(loop.turns) == pytest.approx(5 / (seconds + 0.001), abs=2)
