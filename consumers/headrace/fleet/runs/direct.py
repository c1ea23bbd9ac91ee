"""Taking runs, and reaching them, within this worker. Kafka carries whatever does not fit at once."""

import asyncio
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from headrace.engine.rules.capacity import Reservation
from headrace.engine.rules.delivery import is_suspect
from headrace.fleet.runs.claims import Claimer
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.metrics import Metrics
from headrace.model.large_values import full_size
from headrace.model.letters import Letter
from headrace.model.runs import Head
from headrace.model.topics import ROUTER
from headrace.sdk.catalog import Catalog
from headrace.store import transitions
from headrace.store.heads import Stored
from headrace.store.schema import grouped
from headrace.store.store import Store


class DirectRuns:
    """The worker's `LocalRuns`. Effects are made before the runs that they serve, so those are given as functions."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        lease: Lease,
        metrics: Metrics,
        runs: Callable[[], OwnedRuns],
        claimer: Callable[[], Claimer],
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._lease = lease
        self._handovers = metrics.handovers
        self._runs = runs
        self._claimer = claimer
        self._lanes: dict[str, Lane] = {}

    def serve(self, lane: Lane) -> None:
        """The Router is left out: what is sent there must take its turn."""
        if lane.name != ROUTER:
            self._lanes[lane.name] = lane

    def has(self, key: str) -> bool:
        return self._runs().has(key)

    def notice_mail(self, key: str, count: int) -> None:
        self._runs().notice_mail(key, count)

    def notice_letter(self, key: str) -> int | None:
        run = self._runs().active.get(key)
        return run.head.epoch if run is not None and run.notice_letter() else None

    def hand(self, key: str, letter: Letter) -> asyncio.Future[bool] | None:
        run = self._runs().active.get(key)
        return None if run is None else run.hand(letter)

    def may_claim(self, lane: str) -> bool:
        served = self._lanes.get(lane)
        return served is not None and served.has_partitions and not served.crowded

    async def insert_children(self, children: Sequence[Head], wanted: Collection[str]) -> Stored:
        runs, owner = self._runs(), self._lease.owner
        heads = list(children)
        mine: dict[str, tuple[Lane, Reservation]] = {}
        for index, child in enumerate(heads):
            may = child.key in wanted and self.may_claim(child.lane) and self.would_claim(child)
            if may and (room := self._room_for(child)):
                mine[child.key] = room
                runs.arriving.add(child.key)
                # A copy, since a batch that fails is tried again in parts.
                head = heads[index] = replace(child, due=None)
                transitions.START.apply(head, owner=owner, version=self._catalog.version_for(head))
        arriving = list(mine)
        try:
            stored = await self._store.heads.insert(heads)
            await self._begin([head for head in stored.fresh if head.owner], stored.repeated, mine)
        finally:
            runs.arriving.difference_update(arriving)
            for lane, reservation in mine.values():
                lane.free(reservation)
        return stored

    async def _begin(
        self, heads: list[Head], repeated: Collection[str], mine: dict[str, tuple[Lane, Reservation]]
    ) -> None:
        runs = self._runs()
        if repeated:
            # An earlier owner of the parent may have stored the child, which is then not this worker's.
            doubtful = [head for head in heads if head.key in repeated]
            heads = [head for head in heads if head.key not in repeated] + await self._store.heads.still_owned(doubtful)
        if not heads:
            return
        sizes = {head.key: full_size(head.input, head.types) for head in heads}
        unread = await self._store.inbox.unread(sizes, lambda key, size: mine[key][1].memory.reserve(sizes[key] + size))
        self._handovers.labels("child").inc(len(heads))
        with runs.env.tasks.hidden_loop:
            for head in heads:
                runs.begin(*mine.pop(head.key), head, unread.pop(head.key, None))

    def would_claim(self, head: Head) -> bool:
        """Whether it could, given room. A large or parked run may be long in the reading, so it takes its lane."""
        plain = not (head.size or head.parked or is_suspect(head.attempt)) and self._catalog.has_code_for(head)
        return plain and head.lane in self._lanes and head.status in transitions.CLAIM.before

    async def claim(
        self, heads: Sequence[Head], *, asked: Collection[str] = (), forced: Collection[str] = ()
    ) -> Collection[str]:
        heads = [head for head in heads if head.key in forced or self.may_claim(head.lane)]
        won: set[str] = set()
        for name, members in grouped((head.lane, head) for head in heads if self.would_claim(head)).items():
            wanted = [(head, room[1]) for head in members if (room := self._room_for(head, head.key in forced))]
            won.update(await self._claimer().claim(self._lanes[name], wanted, asked))
        self._handovers.labels("woken").inc(len(won))
        return won

    def _room_for(self, head: Head, slotless: bool = False) -> tuple[Lane, Reservation] | None:
        if self.has(head.key) or self._runs().stopping or not self._lease.allows(self._lease.owner):
            return None
        lane, size_bytes = self._lanes[head.lane], full_size(head.input, head.types)
        if slotless:
            reservation = lane.take_staying_room(head.workspace, size_bytes)
        else:
            reservation = lane.take_free_room(head.workspace, head.workflow, size_bytes, self._store.now())
        return None if reservation is None else (lane, reservation)
