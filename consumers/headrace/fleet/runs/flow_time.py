"""Holding the costly flows of each workspace to a share of the event loop, which all workspaces have in common."""

import time
from collections.abc import Callable
from functools import partial

from headrace.fleet.runtime.tasks import Tasks

_SHARE = 0.25
# An ordinary flow decides in less time than this, and is never slowed.
_FREE_SECONDS = 0.001
# An idle workspace has this long's share in hand, so that a rare collection of garbage delays nothing.
_SAVED_SECONDS = 0.2


class FlowTime:
    def __init__(
        self, tasks: Tasks, monotonic: Callable[[], float], cpu: Callable[[], float] = time.thread_time
    ) -> None:
        self._tasks = tasks
        self._monotonic = monotonic
        self._cpu = cpu
        # When each workspace's runs may go on, and those that wait for it, in turn.
        self._free_at: dict[str, float] = {}
        self._held: dict[str, dict[Callable[[], None], None]] = {}

    def mark(self) -> tuple[float, float]:
        return self._monotonic(), self._cpu()

    def charge(self, workspace: str, mark: tuple[float, float]) -> None:
        """For the time since the mark, less any in which other threads or processes had the core."""
        now = self._monotonic()
        if now - mark[0] > _FREE_SECONDS and (seconds := self._cpu() - mark[1]) > _FREE_SECONDS:
            earliest = now - _SAVED_SECONDS
            self._free_at = {each: at for each, at in self._free_at.items() if at > earliest}
            self._free_at[workspace] = self._free_at.get(workspace, earliest) + seconds / _SHARE

    def holds(self, workspace: str, go_on: Callable[[], None]) -> bool:
        """Whether a run must wait. If so, `go_on` is called in its turn."""
        if not (seconds := self._wait(workspace)):
            return False
        if workspace not in self._held:
            self._tasks.later(seconds, partial(self._release, workspace))
        self._held.setdefault(workspace, {})[go_on] = None
        return True

    def _wait(self, workspace: str) -> float:
        return max(0, at - self._monotonic()) if (at := self._free_at.get(workspace)) is not None else 0

    def _release(self, workspace: str) -> None:
        held = self._held[workspace]
        while held and not self._wait(workspace):
            del held[go_on := next(iter(held))]
            go_on()
        if held:
            self._tasks.later(self._wait(workspace), partial(self._release, workspace))
        else:
            del self._held[workspace]
