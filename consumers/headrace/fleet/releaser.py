"""Letting held runs go as tokens return, in turn across workspaces and workflows."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping

from headrace.engine.admission import Rules, in_turn
from headrace.fleet.base import Base
from headrace.fleet.scheduler import Scheduler
from headrace.model.runs import unscoped
from headrace.model.topics import ROUTER
from headrace.store.meters import Snapshot

_PER_QUEUE = 500
_QUEUES_AT_ONCE = 50


class Releaser:
    def __init__(self, base: Base, scheduler: Scheduler) -> None:
        self._base = base
        self._store = base.store
        self._scheduler = scheduler
        # The queues in the order of their turns.
        self._turns: dict[str, None] = {}

    async def release(self) -> None:
        while await self._round():
            pass

    async def _round(self) -> bool:
        """Give every queue a turn. True if more could go at once."""
        base = self._base
        queues = await self._store.held.queues()
        mine = dict.fromkeys(queue for queue in queues if base.has_chore(f"held/{unscoped(queue)[0]}"))
        self._turns = {queue: None for queue in mine if queue not in self._turns} | {
            queue: None for queue in self._turns if queue in mine
        }
        turns = list(self._turns)
        more = False
        for first in range(0, len(turns), _QUEUES_AT_ONCE):
            more |= await self._serve(turns[first : first + _QUEUES_AT_ONCE])
        return more

    async def _serve(self, queues: list[str]) -> bool:
        await self._base.refresh_policy()
        rules = self._open(queues)
        meters = dict.fromkeys(meter for each in rules.values() for meter in (each.soft, each.own) if meter)
        seen = await self._store.meters.look(meters)
        most, _ = in_turn([(queue, each, _PER_QUEUE) for queue, each in rules.items()], seen.left)
        counts = await self._let_go(await self._oldest(most), rules, seen)
        # Whoever got the odd token goes last.
        for queue in sorted(counts, key=counts.__getitem__):
            self._turns[queue] = self._turns.pop(queue)
        return _PER_QUEUE in counts.values()

    async def empty_short(self, queues: Collection[str], seen: Snapshot) -> list[str]:
        """Release those of these queues that the tokens in `seen` cover whole, and return them.

        Admission does this first. Otherwise steady traffic would always find an earlier run held, and join it.
        """
        rules = self._open(queues)
        room = {
            queue: min([_PER_QUEUE, *(seen.left.get(meter, 0) for meter in (each.soft, each.own) if meter)])
            for queue, each in rules.items()
        }
        oldest = await self._oldest({queue: count for queue, count in room.items() if count > 1})
        short = {queue: keys for queue, keys in oldest.items() if len(keys) < room[queue]}
        counts = await self._let_go(short, rules, seen)
        return [queue for queue, keys in short.items() if counts[queue] == len(keys)]

    def _open(self, queues: Collection[str]) -> dict[str, Rules]:
        now = self._base.now()
        every = {queue: self._base.policy.rules(*unscoped(queue)) for queue in queues}
        return {queue: rules for queue, rules in every.items() if rules.paused_until <= now and not rules.disabled}

    async def _oldest(self, counts: Mapping[str, int]) -> dict[str, list[str]]:
        found = await asyncio.gather(*(self._store.held.oldest(queue, count) for queue, count in counts.items()))
        return dict(zip(counts, found, strict=True))

    async def _let_go(
        self, oldest: Mapping[str, list[str]], rules: Mapping[str, Rules], seen: Snapshot
    ) -> Counter[str]:
        """As many of each queue's runs as tokens can be had for."""
        base, store = self._base, self._store
        lengths = [(queue, rules[queue], len(keys)) for queue, keys in oldest.items()]
        _, wanted = in_turn(lengths, seen.left)
        counts, _ = in_turn(lengths, await store.meters.take(wanted, seen, base.stamps))
        if counts:
            keys = [key for queue, count in counts.items() for key in oldest[queue][:count]]
            base.metrics.released.inc(await store.held.release(keys))
        for queue in counts:
            self._scheduler.nudge(ROUTER, unscoped(queue)[0])
        return counts
