"""One look by one worker at one division: report what it has used, grant permits in turn, and queue the rest.

The division is read before its tickets, and written only if it is still as read. Nothing is granted before that write.
A run is let go only if its ticket was found in the queue and uncalled, and a write then said that there is a queue.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from headrace.engine.rules import step_limits as rules
from headrace.engine.rules.step_limits import AHEAD_MS, GRACE_MS, Outlook
from headrace.fleet.runs.limits.local import LocalDivision, Permit, Waiter
from headrace.fleet.runs.limits.queues import Queues
from headrace.model.errors import Code
from headrace.model.runs import STORED_FORMAT, Failure
from headrace.model.step_limits import Division, Share, StepTicket, Terms
from headrace.store.schema import grouped

_POLL_MS, _LONGEST_POLL_MS, _REPORT_MS = 40, 500, 150
_SILENT_MS = 1000
_BEHIND_PER_ROUND = 200
_FULL = Failure(Code.LIMIT_EXCEEDED.value, "The workspace has `max_waiting_steps` steps that wait for a limit already")


class Outcome(NamedTuple):
    # When this worker must look again, unless something happens first.
    next_at: int | None
    to_call: Sequence[StepTicket] = ()
    to_set_aside: Sequence[StepTicket] = ()


class Round:
    def __init__(
        self, queues: Queues, local: LocalDivision, terms: Terms, owner: str, stamp: Callable[[int], str]
    ) -> None:
        self._queues = queues
        self._local = local
        self._terms = terms
        self._owner = owner
        self._stamp = stamp
        # A run of an earlier name is about to be dropped.
        self._waiters = {id: each for id, each in local.waiters.items() if each.head.owner == owner}
        # The stored tickets of this worker's waiters, and those that are yet to be stored.
        self._mine: dict[str, StepTicket] = {}
        self._new: dict[str, StepTicket] = {}
        # The front of the queue with both of those, in turn.
        self._line: list[StepTicket] = []
        # Whether the queue may have tickets that are not in the line.
        self._has_more = False
        # Whether some waiters are left for the next round.
        self._is_partial = False
        # How much of the line has no gaps, and the spare permits that this worker's share was counted with.
        self._sure = self._spare = 0

    async def play(self) -> Outcome:
        local, queues = self._local, self._queues
        for waiter in self._waiters.values():
            waiter.is_rung = False
        if local.left:
            await queues.remove(left := local.left[:])
            del local.left[: len(left)]
        known = local.known
        old = known if known and not known.queued else await queues.read(local.id, local.workspace)
        local.known, local.bounds_places = None, self._terms.concurrency is not None
        new, reported = await self._brought_up_to_date(old)
        await self._form_line(new)

        now = queues.now()
        outlook, line = Outlook(new, self._terms, now), self._line
        times = outlook.grantable(self._sure)
        # This worker's steps take the earliest times, since the others' owners will find only those that are left.
        served = dict(zip((each.id for each in line[: len(times)] if self._still_waits(each.id)), times, strict=False))
        new.paced_until = outlook.paced_until(times[: len(served)])
        near = line[: max(len(times), outlook.near())]
        rest = [ticket for ticket in line if ticket.id not in served]
        new.queued = bool(rest) or self._has_more
        rules.note_served(new, (ticket for ticket in line if ticket.id in served), now)
        sleepers = await self._renew_tickets(new, {each.id for each in near}, served, now)
        others = [ticket for ticket in near if ticket.id not in self._waiters]
        to_call = [ticket for ticket in others if ticket.called is None]
        absent = [ticket for ticket in others if ticket.called is not None and ticket.called + GRACE_MS <= now]
        calls = (now if each.called is None else each.called for each in near if each.id not in served)
        looks = [min((at + GRACE_MS for at in calls), default=None), outlook.next_near_at(len(near))]

        wanted = 0 if new.queued else min(local.spare_wanted(now), outlook.spare(len(served) - local.spare))
        more_spare = self._write_share(new, served, wanted, now)
        rules.schedule(new, self._terms, looks, now)
        is_due = old.due is not None and old.due <= now
        if served or sleepers or self._new or to_call or absent or is_due or local.spare or _differs(old, new):
            if not await self._write(old, new):
                return Outcome(now)
            local.add_spare(more_spare, now)
        else:
            new = old
        local.known = new
        del local.starts[:reported]

        self._grant(served)
        await self._join([each for each in rest if each.id in self._new], {each.id for each in near}, now)
        for waiter in sleepers:
            if local.waiters.get(waiter.ticket_id) is waiter and not waiter.is_rung:
                del local.waiters[waiter.ticket_id]
                waiter.sleep()
        for id in filter(self._still_waits, self._waiters):
            self._waiters[id].note_queued()
        has_far = self._is_partial or any(self._still_waits(each.id) for each in line[len(near) :])
        return Outcome(now if has_far else self._next_look(outlook, now), to_call, absent)

    def _still_waits(self, ticket_id: str) -> bool:
        return ticket_id in self._waiters and self._local.waiters.get(ticket_id) is self._waiters[ticket_id]

    async def _brought_up_to_date(self, old: Division) -> tuple[Division, int]:
        """A copy with what this worker has used and without the dead, and how many of its starts are in that."""
        local, new = self._local, copy.copy(old)
        new.turns, now = dict(old.turns), self._queues.now()
        unreported: list[tuple[int, int]] = []
        is_silent = any(each.worker != self._owner and each.at + _SILENT_MS < now for each in old.shares)
        if is_silent and local.looked_for_dead_at + _SILENT_MS <= now:
            # A worker registers before it takes a permit, so one that this later read lacks is dead.
            living = await self._queues.living([local.id])
            now = self._queues.now()
            unreported = rules.drop_dead(new, living, now)
            local.looked_for_dead_at = 0 if unreported else now
        if old.queued or now >= local.spare_until:
            local.spare = 0
        places, pending = local.collect(now)
        new.shares = [each for each in new.shares if each.worker != self._owner]
        new.shares.append(Share(self._owner, now, places, pending))
        new.paused_until = local.paused_until = max(old.paused_until, local.paused_until)
        rules.slide(new, self._terms, [*unreported, *Counter(local.starts).items()], now)
        self._spare = local.spare
        return new, len(local.starts)

    async def _form_line(self, division: Division) -> None:
        queues, waiters = self._queues, self._waiters
        front: list[StepTicket] = []
        last: tuple[int, str] | None = None
        if division.queued:
            served = {ticket for share in division.shares for ticket in share.served}
            most = Outlook(division, self._terms, queues.now()).near() + len(served) + 1
            front = await queues.front(division.id, most)
            self._has_more = len(front) == most
            last = _place(front[-1]) if self._has_more else None
            front = [each for each in front if each.id not in served or each.id in waiters]
        self._mine = {each.id: each for each in front if each.id in waiters}
        if division.queued and len(waiters) > len(self._mine) + _BEHIND_PER_ROUND:
            waiters = self._waiters = {id: waiters[id] for id in (*self._mine, *self._some_behind())}
            self._is_partial = True
        if unseen := [id for id, each in waiters.items() if each.may_have_ticket and id not in self._mine]:
            found = await queues.get(unseen)
            self._mine |= {id: found[id] for id in unseen if id in found}
        self._new = {id: _ticket(each, division) for id, each in waiters.items() if id not in self._mine}
        workspaces = list({each.workspace: None for each in self._new.values()}) if division.queued else []
        turns = await asyncio.gather(*(queues.last_turn(division.id, each) for each in workspaces))
        rules.give_turns(division, list(self._new.values()), dict(zip(workspaces, turns, strict=True)), queues.now())
        # One that was set aside has waited its turn.
        mine = (
            e if e.division == division.id else replace(e, turn=min(e.turn, division.turn)) for e in self._mine.values()
        )
        self._line = sorted({each.id: each for each in (*front, *mine, *self._new.values())}.values(), key=_place)
        # Behind the last ticket that was read, the line has gaps.
        self._sure = len(self._line) if last is None else sum(_place(each) <= last for each in self._line)

    def _some_behind(self) -> list[str]:
        """Some of each workspace's waiters that are not at the front. A long round would lose every race to write."""
        behind = grouped((each.head.workspace, id) for id, each in self._waiters.items() if id not in self._mine)
        return list(islice(filter(None, chain.from_iterable(zip_longest(*behind.values()))), _BEHIND_PER_ROUND))

    async def _renew_tickets(
        self, division: Division, near: set[str], served: dict[str, int], now: int
    ) -> list[Waiter]:
        """Keep the tickets of near steps called, and of far ones uncalled. Returns the steps that may sleep."""
        sleepers, changed = [], []
        for ticket in (each for each in self._line if each.id in self._mine and each.id not in served):
            waiter, stored = self._waiters[ticket.id], self._mine[ticket.id]
            is_in_order = stored.division == division.id and stored.epoch == waiter.head.epoch
            if stored.epoch > waiter.head.epoch or (is_in_order and ticket.id not in near and stored.called is None):
                sleepers.append(waiter)
            elif not is_in_order or ticket.id not in near or (stored.called or 0) + GRACE_MS // 2 <= now:
                called = now if ticket.id in near else None
                changed.append(replace(ticket, division=division.id, epoch=waiter.head.epoch, called=called))
        if changed:
            await self._queues.renew(changed)
        return sleepers

    def _write_share(self, division: Division, served: dict[str, int], spare: int, now: int) -> int:
        """Add the new permits to this worker's share. Returns how many spare ones it gains."""
        local, share = self._local, division.shares.pop()
        # Spare permits are given up before the write, and gained after it.
        returned = max(0, local.spare - spare)
        more = max(0, spare - self._spare)
        local.spare -= returned
        change = len(served) + more - returned
        tickets = tuple(id for id in served if id in self._mine)
        if share.places + change or share.unreported + change:
            division.shares.append(Share(self._owner, now, share.places + change, share.unreported + change, tickets))
        return more

    async def _write(self, old: Division, new: Division) -> bool:
        queues = self._queues
        version = new.version = self._stamp(queues.now())
        new.shares = [replace(each, version=version) if each.worker == self._owner else each for each in new.shares]
        if await queues.replace((old.version, new)):
            return True
        stored = await queues.read(new.id, new.workspace)
        is_stored = stored.version == version or any(each.version == version for each in stored.shares)
        self._local.known = None if is_stored else stored
        return is_stored

    def _grant(self, served: dict[str, int]) -> None:
        local = self._local
        for id, at in served.items():
            waiter = self._waiters[id]
            if not self._still_waits(id):
                local.changed(True)
                continue
            del local.waiters[id]
            if id in self._mine:
                local.left.append((id, waiter.head.epoch))
            waiter.grant(Permit(local), at)

    async def _join(self, tickets: Sequence[StepTicket], near: set[str], now: int) -> None:
        """Store new tickets, or refuse their steps."""
        queues, joining = self._queues, []
        for ticket in tickets:
            has_room = await queues.room_for(ticket.workspace) > 0
            if not self._still_waits(ticket.id):
                continue
            waiter = self._waiters[ticket.id]
            if has_room:
                queues.note_joined(ticket.workspace)
                waiter.may_have_ticket = True
                joining.append(replace(ticket, called=now if ticket.id in near else None))
            else:
                del self._local.waiters[ticket.id]
                waiter.refuse(_FULL)
        if joining:
            await queues.insert(joining)

    def _next_look(self, outlook: Outlook, now: int) -> int | None:
        local = self._local
        if local.waiters or local.left:
            # With no time known, the window is full of permits whose use has yet to be reported.
            soonest = next((at - AHEAD_MS for at in outlook.times(1)), now + _REPORT_MS)
            return now + (_POLL_MS if local.left else min(max(soonest - now, _POLL_MS), _LONGEST_POLL_MS))
        if local.has_unreported:
            return now + _REPORT_MS
        return None


def _ticket(waiter: Waiter, division: Division) -> StepTicket:
    head = waiter.head
    return StepTicket(
        id=waiter.ticket_id,
        v=STORED_FORMAT,
        run=head.key,
        workspace=head.workspace,
        epoch=head.epoch,
        division=division.id,
        turn=0,
        order=waiter.order,
    )


def _place(ticket: StepTicket) -> tuple[int, str]:
    return ticket.turn, ticket.order


def _differs(old: Division, new: Division) -> bool:
    """Whether it is worth a write. Starts that leave the window are not."""
    before, after = ({each.worker: (each.places, each.unreported) for each in one.shares} for one in (old, new))
    is_sooner = new.due is not None and (old.due is None or new.due + _POLL_MS < old.due)
    has_starts = not set(new.starts) <= set(old.starts)
    return (
        before != after or has_starts or is_sooner or (old.queued, old.paused_until) != (new.queued, new.paused_until)
    )
