"""Drawing on many meters at once: from this process's leases, or else by a read and a conditional bulk write."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from headrace.model.meters import LEASE_MS, Meter, Reading, TokenLease
from headrace.model.runs import Stamps
from headrace.store.database import Database
from headrace.store.meter_documents import MeterDocuments, StoredMeter

# A lease is spent no more this long before it lapses, which leaves time to return it.
_RETURN_MS = 5000
# Holders look for recalls twice a second. One that has not answered after these rounds counts as crashed.
_RECALL_ROUNDS, _RECALL_SECONDS = 60, 0.05
_RETURNED_AT_ONCE = 250


class Snapshot(NamedTuple):
    left: dict[Meter, int]
    stored: dict[str, StoredMeter]


@dataclass(slots=True)
class _Held:
    meter: Meter
    lease: TokenLease
    spent: int = 0


@dataclass(slots=True)
class _Draw:
    meter: Meter
    wanted: int
    returned: _Held | None
    may_lease: bool
    granted: int = 0
    leased: TokenLease | None = None
    # It must be tried again when other replicas have returned their leases.
    waits: bool = False


class Meters:
    def __init__(self, database: Database) -> None:
        self._now = database.now_ms
        self._documents = MeterDocuments(database)
        self._held: dict[str, _Held] = {}
        # Meters whose next lease is being written. A process holds one lease of each.
        self._leasing: set[str] = set()

    async def look(self, meters: Collection[Meter], most: Mapping[Meter, int] | None = None) -> Snapshot:
        """Find how much `take` may get. A meter is not read if a lease covers the `most` that will be taken from it."""
        now = self._now()
        left = {meter: count for meter, count in (most or {}).items() if self._covering(meter, count, now)}
        others = [meter for meter in meters if meter not in left]
        stored = await self._documents.read([meter.id for meter in others])
        now = self._now()
        for meter in others:
            reading = _current(meter, stored.get(meter.id), self._held.get(meter.id), now)
            # Leased tokens are within reach until a recall, which `take` makes. It waits for those of a hard limit.
            if reading.recalled is None or meter.period_start is not None:
                reading = reading._replace(leases=())
            left[meter] = meter.left(reading, now)
        return Snapshot(left, stored)

    async def take(
        self, wanted: Mapping[Meter, int], seen: Snapshot, stamps: Stamps, *, may_lease: bool = False
    ) -> dict[Meter, int]:
        """Take what is wanted from each meter, or what is left. A crash may waste tokens, but never overspends."""
        now, draws = self._now(), []
        for meter, count in wanted.items():
            if held := self._covering(meter, count, now):
                held.spent += count
            elif count:
                draws.append(self._begin(meter, count, may_lease))
        await self._draw(draws, seen.stored, stamps)
        return dict(wanted) | {draw.meter: draw.granted for draw in draws}

    async def return_leases(self, stamps: Stamps, *, every: bool = False) -> None:
        """Return the leases that have been recalled or are about to lapse, or else `every` one."""
        if not self._held:
            return
        recalled = set() if every else await self._documents.recalled(self._now() - LEASE_MS)
        soon = self._now() + _RETURN_MS
        ids = [id for id, held in self._held.items() if every or id in recalled or held.lease.until <= soon]
        ids.sort(key=lambda id: id not in recalled)
        for first in range(0, len(ids), _RETURNED_AT_ONCE):
            stored = await self._documents.read(part := ids[first : first + _RETURNED_AT_ONCE])
            draws = [self._begin(self._held[id].meter, 0, False) for id in part if id in self._held]
            await self._draw(draws, stored, stamps)

    def _covering(self, meter: Meter, count: int, now: int) -> _Held | None:
        held = self._held.get(meter.id)
        if held is None or held.spent + count > held.lease.tokens or held.lease.until <= now + _RETURN_MS:
            return None
        # A lease from before a change of the limit is not spent.
        return held if held.meter == meter else None

    def _begin(self, meter: Meter, count: int, may_lease: bool) -> _Draw:
        if may_lease := may_lease and meter.id not in self._leasing:
            self._leasing.add(meter.id)
        return _Draw(meter, count, self._held.pop(meter.id, None), may_lease)

    async def _draw(self, draws: list[_Draw], stored: Mapping[str, StoredMeter], stamps: Stamps) -> None:
        pending, rounds = draws, 0
        try:
            while pending:
                now = self._now()
                token = stamps.next(now)
                changes = {}
                for draw in pending:
                    old = stored.get(draw.meter.id)
                    if (new := _decide(draw, old, token, now, patient=rounds < _RECALL_ROUNDS)) is not None:
                        changes[draw.meter] = (old, new)
                lost, stored = await self._documents.write(changes, token)
                pending = [draw for draw in pending if draw.waits or draw.meter in lost]
                if pending and not lost:
                    rounds += 1
                    await asyncio.sleep(_RECALL_SECONDS)
                    stored = await self._documents.read([draw.meter.id for draw in pending])
                elif unread := [draw.meter.id for draw in pending if draw.meter not in changes]:
                    stored |= await self._documents.read(unread)
            self._held |= {draw.meter.id: _Held(draw.meter, draw.leased) for draw in draws if draw.leased}
        finally:
            self._leasing.difference_update(draw.meter.id for draw in draws if draw.may_lease)


def _current(meter: Meter, stored: StoredMeter | None, own: _Held | None, now: int) -> Reading:
    """The reading once this process's lease, and any that have lapsed, are ended."""
    if stored is None:
        return Reading()
    reading = meter.end_lapsed_leases(stored.reading, now)
    return reading if own is None else meter.end_lease(reading, own.lease, own.spent, now)


def _decide(draw: _Draw, stored: StoredMeter | None, token: str, now: int, *, patient: bool) -> Reading | None:
    """Fill in what the draw gets if its write succeeds, and return the reading to write, if any."""
    meter = draw.meter
    reading = _current(meter, stored, draw.returned, now)
    is_busy, left = now - reading.at < LEASE_MS, meter.left(reading, now)
    # A start that a hard limit turns away has failed for good, so the leases of others come back first.
    short = left < draw.wanted and bool(reading.leases) and meter.period_start is not None
    if short and not patient:
        for lease in reading.leases:
            reading = meter.end_lease(reading, lease, lease.tokens, now)
    draw.waits, draw.leased = short and patient, None
    draw.granted = 0 if draw.waits else min(draw.wanted, left)
    if draw.granted:
        reading = meter.spend(reading, draw.granted, now)
    if draw.waits or meter.is_low(reading, now):
        if reading.leases and reading.recalled is None:
            reading = reading._replace(recalled=now)
    elif draw.may_lease and is_busy and reading.recalled is None and (tokens := meter.block()):
        draw.leased = TokenLease(token, tokens, now + LEASE_MS)
        reading = reading._replace(leases=(*reading.leases, draw.leased))
    return None if reading == (stored.reading if stored else Reading()) else reading
