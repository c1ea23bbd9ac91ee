"""What one worker has of one division of a limit: its permits, and the steps in its memory that wait for one."""

from collections.abc import Callable
from math import inf
from typing import Protocol

from headrace.engine.rules.step_limits import CLOCK_SLACK_MS, MARGIN_MS
from headrace.model.runs import Failure, Head
from headrace.model.step_limits import Division

# Spare permits are used for only so long after the write that took them, so that pauses and changes are soon seen.
SPARE_MS = 500


class Permit:
    """Leave for one attempt to start. `begin` is called on the step's thread, and all else on the event loop."""

    __slots__ = ("_division", "began", "ended", "is_reported")

    def __init__(self, division: "LocalDivision") -> None:
        self._division = division
        self.began = self.ended = 0
        self.is_reported = False
        division.permits[self] = None

    def begin(self, now: int) -> bool:
        if self._division.paused_until > now:
            return False
        self.began = now
        return True

    def end(self, now: int, pause_ms: int = 0) -> None:
        """Its step has returned, or will never start."""
        division, self.ended = self._division, now
        if pause_ms:
            division.paused_until, division.spare = max(division.paused_until, now + pause_ms), 0
        division.changed(bool(pause_ms) or not self.began)


class Waiter(Protocol):
    """A step that wants a permit. It gets one answer, unless it is withdrawn first."""

    ticket_id: str
    head: Head
    order: str
    may_have_ticket: bool
    # Its run has had mail since the present round began, which may be its call.
    is_rung: bool

    def grant(self, permit: Permit, at: int) -> None:
        """It may start at that time."""

    def note_queued(self) -> None:
        """It will have to wait for a moment."""

    def sleep(self, until: int | None = None, why: str = "") -> None:
        """Its run may be let go. With no time, the run will be woken when its turn is near."""

    def wake(self) -> bool:
        """Have a sleeping one ask again. False if its run is being let go."""

    def refuse(self, why: Failure) -> None: ...


class LocalDivision:
    def __init__(
        self, id: str, limit: str, workspace: str | None, look: Callable[["LocalDivision", bool], None]
    ) -> None:
        self.id = id
        self.limit = limit
        self.workspace = workspace
        self._look = look
        # The document as it was last read or written, unless a write has since missed.
        self.known: Division | None = None
        self.waiters: dict[str, Waiter] = {}
        self.permits: dict[Permit, None] = {}
        # The times of starts that are yet to be written.
        self.starts: list[int] = []
        # Tickets to delete, each with its run's epoch.
        self.left: list[tuple[str, int]] = []
        self.paused_until = 0
        self.spare = self.spare_until = self._refill_at = 0
        # When it was last asked for permits in a row, and for how many since.
        self.asked_since = self.asked = self._asked_before = 0
        self.looked_for_dead_at = 0
        self.bounds_places = False
        # The name that its share is under.
        self.owner = ""

    def changed(self, is_urgent: bool) -> None:
        # While there are spare permits, a round is planned anyway.
        if is_urgent or not self.spare:
            self._look(self, is_urgent or (self.bounds_places and self.known is not None and self.known.queued))

    def take_spare(self, now: int, owner: str | None) -> Permit | None:
        if now - self.asked_since > SPARE_MS // 2:
            self._asked_before = self.asked if now - self.asked_since <= SPARE_MS else 0
            self.asked_since, self.asked = now, 0
        self.asked += 1
        if not self.spare or now >= self.spare_until or owner != self.owner:
            return None
        self.spare -= 1
        if self.spare == self._refill_at:
            self.changed(True)
        return Permit(self)

    def spare_wanted(self, now: int) -> int:
        """Enough for a moment at the present pace. A step that comes alone takes none."""
        lately = max(self.asked, self._asked_before) if now - self.asked_since <= SPARE_MS else 0
        return 2 * lately if lately > 1 else 0

    def add_spare(self, count: int, since: int) -> None:
        self.spare += count
        self.spare_until, self._refill_at = since + SPARE_MS, self.spare // 2

    def collect(self, now: int) -> tuple[int, int]:
        """Note the starts whose times are settled. Returns how many permits hold a place, and are unreported."""
        places = unreported = self.spare
        for permit in list(self.permits):
            if not permit.is_reported:
                if permit.began and (at := min(permit.ended or inf, permit.began + MARGIN_MS)) <= now:
                    self.starts.append(int(at) + CLOCK_SLACK_MS)
                    permit.is_reported = True
                elif not permit.ended:
                    unreported += 1
            if permit.ended:
                del self.permits[permit]
            else:
                places += 1
        return places, unreported

    @property
    def has_unreported(self) -> bool:
        return bool(self.spare or self.starts) or not all(permit.is_reported for permit in self.permits)

    @property
    def has_news(self) -> bool:
        """Whether it has something to write that does not wait for a step."""
        return bool(self.spare or self.starts or self.left) or any(permit.ended for permit in self.permits)
