"""Simulated processes: the production worker and quarantine process, which can be killed, frozen and drained."""

import asyncio
from functools import partial

from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.fleet.process.executor import Executor
from headrace.fleet.process.quarantine_child import give_way, run_group
from headrace.fleet.process.worker import Worker
from headrace.fleet.runtime.lease import Lease
from headrace.model.topics import ROUTER
from tests.simulation.faults import FaultyBroker, FaultyDatabase
from tests.simulation.threads import SimulatedThreads
from tests.simulation.violations import Violation
from tests.support.executors import quarantine_of


class Process:
    def __init__(self, world, parent=None):
        self.world = world
        self.parent = parent
        self.name = f"p{len(world.processes):03d}"
        world.processes.append(self)
        self.dead = world.loop.create_future()
        self.frozen_until = 0.0
        self.on_last_attempt = False
        self.drain_ends = float("inf")
        self.broker = FaultyBroker(self, world.cluster)
        lease = Lease(self.name, world.settings.delivery.dead_after_seconds, world.loop.time)
        self.executor = Executor(
            world.settings,
            world.catalog,
            FaultyDatabase(self, world.server),
            self.broker,
            lease,
            partial(SimulatedThreads, self),
            parent=parent and parent.name,
            on_error=self._failed,
        )
        self.executor.tasks.failure.add_done_callback(lambda failure: self._failed(failure.result()))
        self.executor.tasks.spawn(lease.keep(self.executor.store, dict))

    @property
    def children(self):
        return [each for each in self.world.processes if each.parent is self and not each.dead.done()]

    @property
    def may_fail(self):
        """A run that is killed on its last attempt reaches the cap by right, so that is not done to the innocent."""
        return not any(each.on_last_attempt for each in (self, *self.children))

    @property
    def is_overdue(self):
        """Whether its time to drain has run out."""
        return self.world.loop.time() >= (self.parent or self).drain_ends

    def _failed(self, error):
        violation = Violation("contained", ["a process failed", self.name, type(error).__name__])
        violation.__cause__ = error
        self.world.faulted(violation)

    async def turn(self):
        """Returns when this process may take its next step; for a dead one, never."""
        while self.world.loop.time() < self.frozen_until:
            await asyncio.sleep(self.frozen_until - self.world.loop.time() + 1e-4)
        if self.dead.done():
            await self.world.loop.create_future()

    async def crash(self):
        self.world.lose(self, *self.children)
        self.end()
        await self.turn()

    def freeze(self, seconds):
        world = self.world
        world.count("freeze")
        world.lose(self)
        self.frozen_until = world.loop.time() + seconds
        world.disturb(seconds)
        if seconds > world.dead_after:
            world.loop.call_later(world.dead_after, self.broker.evict)
            world.loop.call_later(seconds, self.rejoin)

    def rejoin(self):
        for source in self.broker.sources if not self.dead.done() else ():
            source.join()

    def end(self):
        if self.dead.done():
            return
        self.dead.set_result(None)
        self.executor.tasks.close()
        for child in self.children:
            child.end()
        self.world.loop.call_later(self.world.dead_after, self.broker.evict)


class Replica(Process):
    def __init__(self, world):
        super().__init__(world)
        self.quarantine = quarantine_of(self.executor, lambda failed_starts: QuarantineProcess(self))
        self.worker = Worker(self.executor, "all", self.quarantine, LocalSandbox(world.catalog))
        self.draining = False
        self.executor.tasks.spawn(self.worker.start(self))

    @property
    def lanes(self):
        return self.worker._lanes

    def drain(self):
        async def drain():
            await asyncio.gather(self.worker.drain(), self.quarantine.drain())
            # One that could not even say that it was leaving is, to the fleet, one that died.
            server = self.world.server
            for process in (each for each in self.world.processes if self in (each, each.parent)):
                if not server.count("workers", {"_id": process.executor.lease.owner, "draining": True}):
                    self.world.lose(process)
            self.end()

        if self.worker.ready and not self.draining and self.may_fail:
            self.world.count("drain")
            self.draining = True
            self.drain_ends = self.world.loop.time() + self.world.settings.drain_seconds
            self.executor.tasks.spawn(drain())


class QuarantineProcess(Process):
    memory_mb = 0

    def __init__(self, parent):
        super().__init__(parent.world, parent)
        self.lanes = [self.executor.lane(ROUTER)]

    @property
    def owner(self):
        return self.executor.lease.owner

    async def open(self):
        return await self._survives(self.executor.start(self))

    async def run(self, epochs):
        heads = self.world.server.find("runs", {"_id": {"$in": list(epochs)}})
        self.on_last_attempt = any(head["attempt"] >= self.world.settings.delivery.max_attempts for head in heads)
        survived = await self._survives(run_group(self.executor, self.lanes[0], epochs))
        self.on_last_attempt = False
        return survived

    def give_way(self):
        give_way(self.executor)

    def drain(self):
        self.executor.tasks.spawn(self.executor.drain(self.world.settings.drain_seconds))

    async def close(self):
        self.end()

    async def _survives(self, work):
        await asyncio.wait([self.executor.tasks.spawn(work), self.dead], return_when=asyncio.FIRST_COMPLETED)
        return not self.dead.done()
