"""Letting held runs go as tokens return, in turn across workspaces and workflows."""

import asyncio

from headrace.engine.admission import in_turn
from headrace.fleet.base import Base
from headrace.fleet.scheduler import Scheduler
from headrace.model.runs import unscoped
from headrace.model.topics import ROUTER

_PER_QUEUE = 500
_QUEUES_PER_ROUND = 50


class Releaser:
    def __init__(self, base: Base, scheduler: Scheduler) -> None:
        self._base = base
        self._store = base.store
        self._scheduler = scheduler
        # When each queue last released a run; the one that has waited longest goes first.
        self._served_at: dict[str, int] = {}

    async def release(self) -> None:
        while await self._round():
            pass

    async def _round(self) -> bool:
        """True if more could go at once."""
        base, store = self._base, self._store
        queues = [queue for queue in await store.held.queues() if base.has_chore(f"held/{unscoped(queue)[0]}")]
        self._served_at = {queue: self._served_at.get(queue, 0) for queue in queues}
        if not queues:
            return False
        await base.refresh_policy()
        now = base.now()
        every = {
            queue: base.policy.rules(*unscoped(queue)) for queue in sorted(queues, key=self._served_at.__getitem__)
        }
        rules = {queue: each for queue, each in every.items() if each.paused_until <= now and not each.disabled}
        seen = await store.meters.look(dict.fromkeys(m for each in rules.values() for m in (each.soft, each.own) if m))
        room = {
            queue: min([_PER_QUEUE, *(seen.left[m] for m in (each.soft, each.own) if m)])
            for queue, each in rules.items()
        }
        open_queues = [queue for queue in rules if room[queue]]
        turn = open_queues[:_QUEUES_PER_ROUND]
        oldest = dict(zip(turn, await asyncio.gather(*(store.held.oldest(q, room[q]) for q in turn)), strict=True))
        lengths = [(queue, rules[queue], len(keys)) for queue, keys in oldest.items()]
        _, wanted = in_turn(lengths, seen.left)
        counts, _ = in_turn(lengths, await store.meters.take(wanted, seen, base.stamps))
        if not counts:
            return False
        released = await store.held.release([key for queue, count in counts.items() for key in oldest[queue][:count]])
        base.metrics.released.inc(released)
        for queue in counts:
            self._served_at[queue] = now
            self._scheduler.nudge(ROUTER, unscoped(queue)[0])
        return len(open_queues) > len(turn) or max(counts.values()) == _PER_QUEUE
