"""A worker's side of the limits on steps. Each division that it has a part in is looked at in rounds, one at a time."""

import asyncio
from collections.abc import Container
from functools import partial
from math import inf

from msgspec.structs import replace

from headrace.engine.failures import AwaitsUpgrade
from headrace.fleet.runs.limits.local import LocalDivision, Waiter
from headrace.fleet.runs.limits.queues import Queues
from headrace.fleet.runs.limits.rounds import Round
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.supervision import Supervision, cause_of
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.errors import Refused
from headrace.model.features import Feature
from headrace.model.logs import log
from headrace.model.runs import Head, Stamps, unescape
from headrace.model.step_limits import TERMS_KEPT_MS, Declared, StoredLimit, Terms, division_id
from headrace.sdk.catalog import Catalog
from headrace.sdk.step_limits import Limit, declared
from headrace.store.store import Store

_DECLARE_AGAIN_MS = 60_000
_REPORT_MS = 50
_PUT_OFF_MS = 10_000
_VISIT_WITHIN_MS = 1000
_AWAITS_FLEET = AwaitsUpgrade(Feature.STEP_LIMITS).failure.message


class Limiter:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        tasks: Tasks,
        supervision: Supervision,
        lease: Lease,
        stamps: Stamps,
        share: ChoreShare,
        queues: Queues,
        features: Container[str],
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._supervision = supervision
        self._lease = lease
        self._stamps = stamps
        self._share = share
        self._queues = queues
        self._features = features
        limits = {step.limit.name: step.limit for step in catalog.steps if step.limit}
        self._declared = {
            name: declared(limit, (step.name for step in catalog.steps if step.limit and step.limit.name == name))
            for name, limit in limits.items()
        }
        self._stored: dict[str, StoredLimit] = {}
        self._read_at = self._declared_at = -inf
        self._reading = asyncio.Lock()
        self.divisions: dict[str, LocalDivision] = {}
        # By ticket, the sleeping steps of runs that are still in memory. Mail would wake all of a run's.
        self.sleepers: dict[str, Waiter] = {}
        # By division: when its next round is, and the timer for that unless a round is under way.
        self._next: dict[str, tuple[float, asyncio.TimerHandle | None]] = {}

    async def declare(self) -> None:
        """Say what the code has, for operators and for workers that lack it."""
        self._declared_at = self._store.now()
        await self._store.step_limits.declare(self._declared)

    def division(self, limit: Limit, workspace: str, key_digest: str) -> LocalDivision:
        if limit.name not in self._declared:
            # Its step is of an app that this worker does not serve.
            self._declared[limit.name] = declared(limit)
        return self._division(division_id(limit.name, workspace if limit.per == "workspace" else None, key_digest))

    def order(self) -> str:
        return self._stamps.next(self._store.now())

    def ask(self, division: LocalDivision, waiter: Waiter) -> None:
        self.sleepers.pop(waiter.ticket_id, None)
        division.waiters[waiter.ticket_id] = waiter
        self._look(division, True)

    def withdraw(self, division_id: str, waiter: Waiter, *, for_good: bool) -> None:
        """Its ticket is kept for the run's next owner, unless the step is no longer wanted."""
        self.sleepers.pop(waiter.ticket_id, None)
        if (division := self.divisions.get(division_id)) and division.waiters.get(waiter.ticket_id) is waiter:
            del division.waiters[waiter.ticket_id]
        if for_good and waiter.may_have_ticket:
            division = self._division(division_id)
            division.left.append((waiter.ticket_id, waiter.head.epoch))
            self._look(division, True)

    def remove_tickets(self, head: Head, only: str | None = None) -> None:
        """For a run that was let go with steps waiting, and no longer wants them."""
        if only is None:
            self._in_background(self._queues.remove_earlier([(head.key, head.epoch)]))
        else:
            self._in_background(self._queues.remove([(only, head.epoch)]))

    async def visit_due(self) -> None:
        """Look at the divisions that no worker may have a step of in memory."""
        by, after = self._store.now() + _VISIT_WITHIN_MS, -1
        while due := await self._store.step_limits.due(by, after):
            for each in due:
                if self._share.includes(each["_id"]) and each["_id"].count("/") == 2:
                    division = self._division(each["_id"])
                    division.known = None
                    self._look_at(division, each["due"])
            after = due[-1]["due"]

    async def settled(self) -> None:
        """Wait until what this worker has used is reported, and its spare permits are returned."""
        for division in list(self.divisions.values()):
            division.spare_until = division.asked_since = 0
            self._look(division, True)
        while any(at < inf and self.divisions[id].has_news for id, (at, _) in self._next.items()) or self._playing:
            await asyncio.sleep(0.01)

    @property
    def _playing(self) -> bool:
        return any(timer is None for _, timer in self._next.values())

    def _division(self, id: str) -> LocalDivision:
        if id not in self.divisions:
            limit, workspace, _ = map(unescape, id.split("/"))
            self.divisions[id] = LocalDivision(id, limit, workspace or None, self._look)
        return self.divisions[id]

    def _look(self, division: LocalDivision, at_once: bool) -> None:
        self._look_at(division, self._store.now() + (0 if at_once else _REPORT_MS))

    def _look_at(self, division: LocalDivision, at: float) -> None:
        if division.id in self._next:
            planned, timer = self._next[division.id]
            if planned <= at:
                return
            if timer is None:
                self._next[division.id] = (at, None)
                return
            timer.cancel()
        seconds = max(0, at - self._store.now()) / 1000
        self._next[division.id] = (at, self._tasks.later(seconds, partial(self._begin_round, division)))

    def _begin_round(self, division: LocalDivision) -> None:
        self._next[division.id] = (inf, None)
        self._tasks.spawn(self._round(division), essential=True)

    async def _round(self, division: LocalDivision) -> None:
        if not await self._supervision.attempt("chore", "step-limits", partial(self._play, division)):
            self._look(division, False)
        if (at := self._next.pop(division.id)[0]) < inf:
            self._look_at(division, at)
        elif not (division.permits or division.waiters):
            del self.divisions[division.id]

    async def _play(self, division: LocalDivision) -> None:
        if Feature.STEP_LIMITS not in self._features and division.waiters:
            self._put_off(division, _AWAITS_FLEET)
            if not (division.permits or division.has_news):
                return
        try:
            terms, owner = await self._terms(division.limit), await self._lease.renewed()
            if division.owner != owner:
                division.owner, division.spare = owner, 0
            outcome = await Round(self._queues, division, terms, owner, self._stamps.next).play()
        except Refused as refusal:
            log.error("step_limit.unreadable", limit=division.limit, reason=cause_of(refusal))
            self._put_off(division, f"a repair of the limit {division.limit}: {refusal}")
            return
        if away := [
            each for each in outcome.to_call if not (each.id in self.sleepers and self.sleepers[each.id].wake())
        ]:
            self._in_background(self._queues.call(away))
        if outcome.to_set_aside:
            self._in_background(self._queues.set_aside(outcome.to_set_aside))
        if outcome.next_at is not None:
            self._look_at(division, outcome.next_at)

    def _put_off(self, division: LocalDivision, why: str) -> None:
        while division.waiters:
            division.waiters.popitem()[1].sleep(self._store.now() + _PUT_OFF_MS, why)

    def _in_background(self, work: asyncio.Future[None]) -> None:
        async def attempt() -> None:
            await self._supervision.attempt("chore", "step-limits", lambda: work)

        self._tasks.spawn(attempt())

    async def _terms(self, name: str) -> Terms:
        """The operator's, or else those of this worker's code, or else those of the code that was last declared."""
        store = self._store
        async with self._reading:
            if (now := store.now()) - self._read_at >= TERMS_KEPT_MS:
                self._stored = {each.name: each for each in await store.step_limits.all()}
                self._read_at = now
                differs = any(self._stored_declaration(each) != mine for each, mine in self._declared.items())
                if differs and now - self._declared_at >= _DECLARE_AGAIN_MS:
                    await self.declare()
        stored, mine = self._stored.get(name), self._declared.get(name)
        if mine is not None:
            return (replace(stored, declared=mine) if stored else StoredLimit(name, mine)).terms
        if stored is None:
            raise Refused(f"{name} is missing from `step_limits`; start a worker whose code has it")
        return stored.terms

    def _stored_declaration(self, name: str) -> Declared | None:
        return self._stored[name].declared if name in self._stored else None
