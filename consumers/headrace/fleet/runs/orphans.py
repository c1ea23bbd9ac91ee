"""Taking a dead worker's runs ahead of every backlog.

They are due meanwhile, so any that this worker cannot take, or does not live to, go by their lanes.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from headrace.engine.rules.capacity import Reservation
from headrace.engine.rules.delivery import is_suspect
from headrace.fleet.runs.claims import Claimer
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runtime.supervision import cause_of
from headrace.model.logs import log
from headrace.model.runs import Head
from headrace.plumbing.batching import Batcher
from headrace.sdk.catalog import Catalog
from headrace.store import transitions
from headrace.store.schema import grouped
from headrace.store.store import Store

Offer = Callable[[Head], None]


class Orphans:
    def __init__(self, store: Store, catalog: Catalog, runs: OwnedRuns, claimer: Claimer) -> None:
        self._store = store
        self._catalog = catalog
        self._runs = runs
        self._claimer = claimer
        self._lanes: dict[str, Lane] = {}
        self._to_quarantine: Offer | None = None
        self._claims: Batcher[tuple[Head, Reservation]] = Batcher(runs.env.tasks, self._claim)

    def serve(self, lane: Lane, to_quarantine: Offer | None) -> None:
        self._lanes[lane.name] = lane
        self._to_quarantine = to_quarantine or self._to_quarantine

    async def take(self, keys: Sequence[str]) -> None:
        """Claim each as room comes for its workspace. A large or parked run may be long in the reading, and is left."""
        found, _ = await self._store.heads.read(keys) if keys else ({}, [])
        heads = [head for head in found.values() if head.status in transitions.CLAIM.before and not head.parked]
        for head in heads:
            is_plain = not (head.size or is_suspect(head.attempt)) and self._catalog.has_code_for(head)
            if is_plain and (lane := self._lanes.get(head.lane)):
                lane.reserve_first(head.workspace, head.workflow, len(head.input), partial(self._granted, head))
        if self._to_quarantine and (suspects := [head for head in heads if is_suspect(head.attempt)]):
            self._runs.env.tasks.spawn(self._offer_when_due(suspects, self._to_quarantine))

    async def _offer_when_due(self, suspects: Sequence[Head], offer: Offer) -> None:
        await asyncio.sleep(max(0, max(head.due or 0 for head in suspects) - self._store.now()) / 1000)
        for head in suspects:
            offer(head)

    def _granted(self, head: Head, reservation: Reservation) -> None:
        self._claims.add((head, reservation))

    async def _claim(self, granted: list[tuple[Head, Reservation]]) -> None:
        runs = self._runs
        for name, members in grouped((head.lane, (head, room)) for head, room in granted).items():
            lane, wanted = self._lanes[name], []
            for head, reservation in members:
                if runs.stopping or runs.has(head.key):
                    lane.free(reservation)
                else:
                    wanted.append((head, reservation))
            try:
                runs.env.metrics.handovers.labels("orphan").inc(len(await self._claimer.claim(lane, wanted)))
            except Exception as error:
                log.error(
                    "orphans.not_claimed", runs=len(wanted), cause=cause_of(error), outcome="they go by their lane"
                )
