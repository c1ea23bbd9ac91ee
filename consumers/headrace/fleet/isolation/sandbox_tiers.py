"""The sandbox on a real worker: processes in three tiers, so that quick calls never wait behind slow ones.

Every call may take the whole deadline. But one that passes its tier's time limit while another owner waits is
interrupted and made again in the next tier, where its owner's other calls follow it for a while. Triggers, queries and
expressions each have their own tiers, and a tier has a process only while it has work.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice

from prometheus_client import Counter

from headrace.engine.rules.functions import failed, outline
from headrace.fleet.isolation.sandbox import Kind, LocalSandbox, Request
from headrace.fleet.isolation.sandbox_process import BatchOutcome, SandboxProcess
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.supervision import SupervisedTask, Supervision
from headrace.fleet.runtime.tasks import wait_for_event
from headrace.flows import no_app
from headrace.model.logs import log
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import AppSpec

DEADLINE_SECONDS = 5
_TIME_LIMITS_SECONDS = (0.25, 1.0, DEADLINE_SECONDS)
_LAST_TIER = len(_TIME_LIMITS_SECONDS) - 1
# While interruptions follow each other this closely, each halves the first tier's time limit, down to the least.
_BURST_SECONDS = 2
_LEAST_TIME_LIMIT_SECONDS = 0.03
_REMEMBER_SECONDS = 60
_IDLE_SECONDS = 30
_CALLS_AT_ONCE = 1000
_BYTES_AT_ONCE = 2_000_000


class ProcessSandbox:
    def __init__(
        self,
        catalog: Catalog,
        memory_mb: int,
        metrics: Metrics,
        supervision: Supervision,
        monotonic: Callable[[], float],
        app_spec: AppSpec | None,
    ) -> None:
        """With no `app_spec`, the app's own functions are called in this process. Expressions need no app."""
        deaths = metrics.counter("sandbox_deaths", "Times that trigger functions or queries hung or died")
        makers: dict[Kind, Callable[[], SandboxProcess]] = {
            "expressions": partial(SandboxProcess, Catalog(no_app.app), memory_mb, no_app.SPEC)
        }
        if app_spec is not None:
            makers["triggers"] = makers["queries"] = partial(SandboxProcess, catalog, memory_mb, app_spec)
        self._tier_sets = {kind: _TierSet(supervision, monotonic, make, kind, deaths) for kind, make in makers.items()}
        self._local = LocalSandbox(catalog)
        has_triggers = any(what != "queries" for _, _, what in outline(catalog))
        self._first_needed = self._tier_sets.get("triggers" if has_triggers else "queries")

    async def open(self) -> None:
        if self._first_needed is not None:
            self._first_needed.tiers[0].wake()

    def submit(self, kind: Kind, request: Request) -> None:
        if (tier_set := self._tier_sets.get(kind)) is None:
            return self._local.submit(kind, request)
        if request.owner in tier_set.slow:
            request.tier = max(request.tier, tier_set.tier_of(request.owner))
        tier_set.tiers[request.tier].add(request)

    def tier_of(self, kind: Kind, owner: str) -> int:
        return self._tier_sets[kind].tier_of(owner) if kind in self._tier_sets else 0

    async def close(self) -> None:
        await asyncio.gather(*(tier.close() for tier_set in self._tier_sets.values() for tier in tier_set.tiers))


class _TierSet:
    """The tiers of one kind of call, and which owners belong in the slower ones."""

    def __init__(
        self,
        supervision: Supervision,
        monotonic: Callable[[], float],
        make_process: Callable[[], SandboxProcess],
        kind: Kind,
        deaths: Counter,
    ) -> None:
        self._monotonic = monotonic
        self._kind = kind
        self._deaths = deaths
        # Per owner its tier, and until when.
        self.slow: dict[str, tuple[int, float]] = {}
        self.tiers = [
            _Tier(supervision, monotonic, self, number, f"sandbox-{kind}-{number}", make_process())
            for number in range(_LAST_TIER + 1)
        ]

    def tier_of(self, owner: str) -> int:
        known = self.slow.get(owner)
        return known[0] if known and known[1] > self._monotonic() else 0

    def note_duration(self, request: Request, seconds: float) -> None:
        self._note_slow(request.owner, sum(seconds > limit for limit in _TIME_LIMITS_SECONDS[:-1]))

    def move(self, request: Request) -> None:
        """Move a request to its owner's tier, or hand it back if it may not move."""
        request.tier = max(request.tier, self.tier_of(request.owner))
        if request.may_move:
            self.tiers[request.tier].add(request)
        else:
            request.finish(None)

    def settle(self, batch: Sequence[Request], outcome: BatchOutcome) -> None:
        for index, (request, result) in enumerate(zip(batch, outcome.results, strict=False)):
            # It is quick after all: the machine was busy, or the function had something to load.
            if request.interrupted and (index < outcome.last or outcome.seconds <= _TIME_LIMITS_SECONDS[0]):
                self.slow.pop(request.owner, None)
            if request.call is not None:
                request.finish(result)
        last = batch[outcome.last]
        self.note_duration(last, outcome.seconds)
        if not (outcome.interrupted or outcome.died):
            return
        last.interrupted = True
        last.deaths += outcome.died
        self._note_slow(last.owner, _LAST_TIER if outcome.died else min(last.tier + 1, _LAST_TIER))
        hung = outcome.seconds >= DEADLINE_SECONDS
        if hung or outcome.died:
            self._deaths.inc()
            log.warning("sandbox.hung" if hung else "sandbox.died", kind=self._kind, source=last.turn)
        # A first death proves nothing: the process may have been killed from outside, or by an earlier call's leak.
        if last.call is not None and (hung or last.deaths > 1):
            what = f"did not return within {DEADLINE_SECONDS} s" if hung else "killed its process"
            last.finish(failed(last.call, what))

    def _note_slow(self, owner: str, tier: int) -> None:
        if tier and tier >= self.tier_of(owner):
            now = self._monotonic()
            if owner not in self.slow:
                self.slow = {name: known for name, known in self.slow.items() if known[1] > now}
            self.slow[owner] = (tier, now + _REMEMBER_SECONDS)


class _Tier:
    """One process, and the requests that wait for it, in turn."""

    def __init__(
        self,
        supervision: Supervision,
        monotonic: Callable[[], float],
        tier_set: _TierSet,
        number: int,
        name: str,
        process: SandboxProcess,
    ) -> None:
        self._supervision = supervision
        self._monotonic = monotonic
        self._tier_set = tier_set
        self._number = number
        self._name = name
        self._process = process
        self._turns: dict[str, deque[Request]] = {}
        self._added = asyncio.Event()
        self._serving: SupervisedTask | None = None
        self._closed = False
        self._time_limit_seconds = _TIME_LIMITS_SECONDS[number]
        self._burst_until = 0.0

    def add(self, request: Request) -> None:
        if (queue := self._turns.get(request.turn)) is None:
            queue = self._turns[request.turn] = deque()
            self.wake()
        while queue and queue[0].call is None:
            queue.popleft()
        queue.append(request)

    def wake(self) -> None:
        self._added.set()
        if self._serving is None and not self._closed:
            self._serving = self._supervision.keep("chore", self._name, self._serve)

    async def close(self) -> None:
        self._closed = True
        if self._serving is not None:
            self._serving.stop()
        await self._process.close()

    async def _serve(self) -> None:
        if self._turns or not self._number:
            await self._process.start()
        if not self._turns:
            await wait_for_event(self._added, _IDLE_SECONDS)
            if self._number and not self._turns:
                await self._process.close()
            return
        if self._monotonic() > self._burst_until:
            self._time_limit_seconds = _TIME_LIMITS_SECONDS[self._number]
        batch, begun = self._next_batch(), 0
        try:
            if calls := [request.call for request in batch if request.call is not None]:
                outcome = await self._process.ask(calls, partial(self._must_stop, batch))
                self._tier_set.settle(batch, outcome)
                begun = outcome.last + 1
                if outcome.interrupted and not self._number:
                    self._time_limit_seconds = max(self._time_limit_seconds / 2, _LEAST_TIME_LIMIT_SECONDS)
                    self._burst_until = self._monotonic() + _BURST_SECONDS
        finally:
            self._put_back(batch, begun)

    def _next_batch(self) -> list[Request]:
        batch: list[Request] = []
        share, size_bytes = max(1, _CALLS_AT_ONCE // len(self._turns)), 0
        for queue in islice(self._turns.values(), _CALLS_AT_ONCE):
            until = len(batch) + share
            while queue and len(batch) < until and size_bytes < _BYTES_AT_ONCE:
                if self._stays(request := queue.popleft()):
                    batch.append(request)
                    size_bytes += request.size_bytes
        return batch

    def _stays(self, request: Request) -> bool:
        if request.call is None:
            return False
        if request.owner in self._tier_set.slow and self._tier_set.tier_of(request.owner) > self._number:
            self._tier_set.move(request)
            return False
        return True

    def _put_back(self, batch: Sequence[Request], begun: int) -> None:
        """Return unanswered requests to the front of their queues, and move the queues that were served to the end."""
        for request in reversed([request for request in batch if request.call and self._stays(request)]):
            self._turns[request.turn].appendleft(request)
        for turn in dict.fromkeys(request.turn for request in batch[:begun]):
            self._turns[turn] = self._turns.pop(turn)
        self._turns = {turn: queue for turn, queue in self._turns.items() if queue}

    def _must_stop(self, batch: Sequence[Request], index: int, seconds: float) -> bool:
        if seconds <= self._time_limit_seconds:
            return False
        running = batch[index]
        self._tier_set.note_duration(running, seconds)
        waiting = chain(batch, *(islice(queue, _CALLS_AT_ONCE) for queue in self._turns.values()))
        return seconds >= DEADLINE_SECONDS or any(each.owner != running.owner and each.call for each in waiting)
