"""Holding back the steps and children of `except` and `finally` blocks until the work before them has ended.

Only their start is put off. The workflow's code runs on as it would, so a journal replays the same either way.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from headrace.engine.replay.calls import Call
from headrace.engine.replay.recorded import ChildCall, Recorded, StepCall, Work
from headrace.engine.replay.summary import EMPTY, JournalSummary


class _After(NamedTuple):
    # The calls whose failure is being handled.
    failed: tuple[Call, ...]
    # Whether to wait for everything that has been cancelled or has timed out, as after a cancel.
    all_abandoned: bool


class CleanUps:
    __slots__ = ("_cancelled", "_parts", "_summary", "held", "lingering")

    def __init__(self, summary: JournalSummary) -> None:
        self._summary = summary
        # Steps whose code is still executing after a timeout or cancel.
        self.lingering: dict[StepCall, None] = {}
        self._cancelled: dict[ChildCall, None] = {}
        self.held: dict[_After, dict[Work, None]] = EMPTY
        self._parts: dict[_After, set[object]] = EMPTY

    def hold(self, call: Work, failed: Collection[Call], all_abandoned: bool) -> None:
        after = _After(tuple(failed), all_abandoned)
        if self.held is EMPTY:
            self.held, self._parts = {}, {}
        if after not in self.held:
            self.held[after] = {}
            self._parts[after] = {part for each in failed for part in each.parts()}
        self.held[after][call] = None

    def child_cancelled(self, call: ChildCall) -> None:
        self._cancelled[call] = None

    def start_unblocked(self, open_calls: Collection[Recorded]) -> None:
        for after, calls in list(self.held.items()):
            if all(call.done for call in calls) or self._blocker(after, open_calls) is None:
                del self.held[after], self._parts[after]
                for call in calls:
                    if not call.done:
                        call.start()

    def waiting_for(self, open_calls: Collection[Recorded]) -> str | None:
        blocker = next(filter(None, (self._blocker(after, open_calls) for after in self.held)), None)
        return None if blocker is None else f"the end of {blocker.describe()}, before its clean-up"

    def cancelled_children(self) -> Iterator[ChildCall]:
        """Those that have not yet reported their end."""
        if len(self._cancelled) > 2 * len(self._summary.cancelled):
            self._cancelled = {call: None for call in self._cancelled if call.key in self._summary.cancelled}
        return (call for call in self._cancelled if call.key in self._summary.cancelled)

    def _blocker(self, after: _After, open_calls: Collection[Recorded]) -> Work | None:
        parts = self._parts[after]

        def is_part(call: Call) -> bool:
            return call in parts or not parts.isdisjoint(call.scopes)

        for abandoned in (self.lingering, self.cancelled_children()):
            if blocker := next((call for call in abandoned if after.all_abandoned or is_part(call)), None):
                return blocker
        started = (
            call
            for call in (open_calls if parts else ())
            if isinstance(call, Work) and is_part(call) and not any(call in held for held in self.held.values())
        )
        return next(started, None)
