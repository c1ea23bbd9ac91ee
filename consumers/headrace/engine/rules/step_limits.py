"""When a limited step may start, and whose turn it is. All of it is pure.

A permit counts against the rate from when it is granted until a period after the time that its worker reports. That is
when its step ended, or `MARGIN_MS` after it began if that is sooner. So the rate also holds where the step's request
arrives, and a permit that waits for a thread cannot crowd a later window.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate, chain, islice, repeat

from headrace.model.step_limits import Division, StepTicket, Terms, digest, period_ms

MARGIN_MS = 100
# Workers know MongoDB's clock only so well.
CLOCK_SLACK_MS = 3
# A permit is granted this long before it may be used, which hides the write.
AHEAD_MS = 100
# A step whose turn is this near is kept in memory, or its run is woken.
NEAR_MS = 1200
MOST_NEAR = 500
# How long the front of a queue is kept for a run that has been called.
GRACE_MS = 3000
_PACE, _MOST_SPACING_MS = 0.75, 10
_MOST_SPARE = 10_000
_WINDOW_ENTRIES = 200
_TURNS_KEPT = 200
# By then the tickets that were given a turn are stored.
_TURN_STORED_MS = 2000
_LOOK_FOR_DEAD_MS, _LOOK_WHEN_IDLE_MS = 2000, 60_000


def slide(division: Division, terms: Terms, reported: Iterable[tuple[int, int]], now: int) -> None:
    """Add starts to the window, and drop those that have left it. A long one is rounded up to later times."""
    period = period_ms(terms)
    counts: Counter[int] = Counter()
    starts = [(at, count) for at, count in chain(division.starts, reported) if count and at + period > now]
    grain = period // _WINDOW_ENTRIES if len(starts) > _WINDOW_ENTRIES else 1
    for at, count in starts:
        counts[-(-at // grain) * grain] += count
    division.starts = sorted(counts.items())


def drop_dead(division: Division, living: Container[str], now: int) -> list[tuple[int, int]]:
    """Free dead workers' places. Returns the starts that they may have made and not reported."""
    dead = [share for share in division.shares if share.worker not in living]
    division.shares = [share for share in division.shares if share.worker in living]
    return [(now + MARGIN_MS, share.unreported) for share in dead]


class Outlook:
    """What a division has room for, by position in its queue."""

    def __init__(self, division: Division, terms: Terms, now: int) -> None:
        self._division = division
        self._now = now
        self._period = period_ms(terms)
        self._earliest = max(now, division.paused_until)
        self._count = terms.rate.count if terms.rate else 0
        # A backlog would otherwise go out in one burst a period, and a quiet workspace's step wait for the next.
        self._spacing = (
            min(_PACE * self._period / self._count, _MOST_SPACING_MS) if self._count and division.queued else 0
        )
        counted = sum(share.unreported for share in division.shares) + sum(count for _, count in division.starts)
        # None where there is no bound. They are below zero if the limit has been lowered.
        self._tokens = terms.rate.count - counted if terms.rate else None
        self._places = terms.concurrency - sum(each.places for each in division.shares) if terms.concurrency else None

    def times(self, most: int) -> list[int]:
        """When the rate and any pause let each of the next steps start, as far as that is known."""
        if self._tokens is None or self._tokens >= most:
            return [self._earliest] * most
        leaving = chain.from_iterable(repeat(at + self._period, count) for at, count in self._division.starts)
        times = chain(repeat(0, max(0, self._tokens)), islice(leaving, max(0, -self._tokens), None))
        return [max(at, self._earliest) for at in islice(times, most)]

    def grantable(self, most: int) -> list[int]:
        """The times of the permits that may be granted now."""
        most = most if self._places is None else max(0, min(most, self._places))
        first = self._division.paced_until if self._spacing else 0
        times = accumulate(
            self.times(most), lambda last, at: max(last + self._spacing, at), initial=first - self._spacing
        )
        return [int(at) for at in islice(times, 1, None) if at <= self._now + AHEAD_MS]

    def paced_until(self, granted: Sequence[int]) -> float:
        return granted[-1] + self._spacing if granted else self._division.paced_until

    def spare(self, granted: int) -> int:
        """How many permits one worker may take for steps that it has yet to be asked for."""
        if self._earliest > self._now:
            return 0
        room = (each - granted for each in (self._tokens, self._places) if each is not None)
        return max(0, min(room, default=_MOST_SPARE * 4) // 4)

    def near(self) -> int:
        """How many steps are likely to start within `NEAR_MS`."""
        return sum(at <= self._now + NEAR_MS for at in self._guessed_times(self._likely_places()))

    def next_near_at(self, position: int) -> int | None:
        """When that position will be near, unless that is up to the steps which are executing."""
        if position >= self._likely_places() or position >= len(times := self._guessed_times(position + 1)):
            return None
        return times[position] - NEAR_MS

    def _guessed_times(self, most: int) -> list[int]:
        """As `times`, supposing that the unreported permits are used now."""
        times = self.times(most)
        guess = max(self._now + self._period, self._earliest)
        return times + [guess] * (min(most, self._count) - len(times))

    def _likely_places(self) -> int:
        if self._places is None:
            return MOST_NEAR
        lately = sum(count for at, count in self._division.starts if at > self._now - 1000)
        return max(0, min(MOST_NEAR, self._places + lately))


def give_turns(division: Division, tickets: Sequence[StepTicket], last_stored: Mapping[str, int], now: int) -> None:
    """Put new tickets in the queue. A workspace has one in each turn, so a quiet one's is in the present turn."""
    for ticket in tickets:
        workspace = digest(ticket.workspace)
        last = max(division.turns.pop(workspace, (-1, 0))[0], last_stored.get(ticket.workspace, -1))
        ticket.turn = max(division.turn, last + 1)
        division.turns[workspace] = (ticket.turn, now)


def note_served(division: Division, tickets: Iterable[StepTicket], now: int) -> None:
    for ticket in tickets:
        division.turn, workspace = max(division.turn, ticket.turn), digest(ticket.workspace)
        if division.turns.get(workspace, (-1, 0))[0] < ticket.turn:
            division.turns[workspace] = (ticket.turn, now)
    # A turn that is far off is forgotten, since its tickets may be cancelled.
    kept = [
        (workspace, (turn, at))
        for workspace, (turn, at) in division.turns.items()
        if turn == division.turn or (turn > division.turn and (turn == division.turn + 1 or now - at < _TURN_STORED_MS))
    ]
    division.turns = dict(kept[-_TURNS_KEPT:]) if division.queued else {}


def schedule(division: Division, terms: Terms, looks: Iterable[int | None], now: int) -> None:
    """Say when some worker must look at the division though none has a step of it in memory, or else when it lapses."""
    times = [at for at in looks if at is not None] if division.queued else []
    if division.shares or (division.queued and not times):
        times.append(now + (_LOOK_FOR_DEAD_MS if division.queued else _LOOK_WHEN_IDLE_MS))
    if times:
        division.due, division.expires = max(now + 1, min(times)), None
    else:
        last_start = division.starts[-1][0] if division.starts else now
        division.due, division.expires = None, max(last_start + period_ms(terms), division.paused_until)
