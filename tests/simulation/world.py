"""One simulation: services, replicas that are restarted when they die, users, faults and checkers."""

import asyncio
import hashlib
import random
from collections import Counter
from functools import cache

import structlog

from headrace.model.settings import Settings
from headrace.model.topics import PROCESS, ROUTER, TOPICS
from headrace.sdk.app import Catalog
from headrace.store.schema import INDEXES
from headrace.store.store import Store
from headrace.testing.memory_cluster import MemoryCluster
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.virtual_loop import VirtualLoop
from tests.simulation.app import app
from tests.simulation.checkers import Checkers
from tests.simulation.faults import Faults, FaultyBroker, FaultyDatabase
from tests.simulation.processes import Replica
from tests.simulation.situations import SITUATIONS
from tests.simulation.users import User

FAULTY_SECONDS = 10.0


@cache
def _settings(max_in_flight):
    delivery = {"max_attempts": 4, "retry_seconds": 0.1, "dead_after_seconds": 1.5}
    return Settings(delivery=delivery, max_in_flight=max_in_flight, drain_seconds=0.5)


class World:
    def __init__(self, loop, seed, situations=None, faults=None):
        self.loop = loop
        self.chance = chance = random.Random(seed)
        self.settings = _settings(chance.choice([3, 5]))
        self.dead_after = self.settings.delivery.dead_after_seconds
        self.catalog = Catalog(app)
        self.server = MemoryServer(loop)
        self.cluster = MemoryCluster(chance.randint(1, 3), loop)
        self.store = Store(MemoryDatabase(self.server))
        self.checkers = Checkers(self)
        self.situations = situations or chance.sample(SITUATIONS, 2)
        self.faults = faults or Faults.drawn(chance)
        self.calm_from = FAULTY_SECONDS
        self.down_until = {FaultyDatabase: 0.0, FaultyBroker: 0.0}
        self.quiet_has_ended = asyncio.Event()
        self.processes = []
        self.deaths = 0
        self.writes = 0
        self.counts = Counter()
        self._history = hashlib.blake2b()
        self._failure = loop.create_future()

    @property
    def fingerprint(self):
        """Of every operation, with its time and its process."""
        return self._history.hexdigest()[:16]

    def trace(self, process, operation):
        self._history.update(f"{self.loop.time()} {process.name} {operation.name} {operation.target}".encode())

    def count(self, fault):
        self.counts[fault] += 1

    def faulted(self, error):
        if not self._failure.done():
            self._failure.set_exception(error)

    def apply(self, operation, items=None):
        items = operation.items if items is None else items
        result = operation.apply(items)
        try:
            if operation.name == "insert" and operation.target == "journal":
                self.checkers.recorded_once([each for i, each in enumerate(items) if i not in result.duplicates])
            elif operation.name == "commit":
                self.checkers.nothing_lost()
            elif operation.target == "runs":
                self.checkers.never_stuck()
                self.checkers.bounded()
        except AssertionError as violation:
            self.faulted(violation)
        return result

    async def run(self):
        self.server.prepare(INDEXES)
        for topic in TOPICS:
            self.cluster.create_topic(topic.name)
        replicas = [self._keep_a_replica() for _ in range(self.chance.choice([1, 2, 2, 2, 3]))]
        everything = [asyncio.create_task(each) for each in (self._live(), self._upheavals(), *replicas)]
        await asyncio.wait([self._failure, everything[0]], return_when=asyncio.FIRST_COMPLETED)
        for process in self.processes:
            process.end()
            for run in process.core.runs.active.values():
                run.execution.close()
        (self._failure if self._failure.done() else everything[0]).result()

    async def _live(self):
        users = [User(self, f"{each.__name__}-{index}") for index, each in enumerate(self.situations)]
        await asyncio.gather(*map(self._act, self.situations, users))
        self.faults = Faults()
        await users[0].until(lambda: not self.checkers.at_rest(), "never stuck", _Lazy(self.checkers.at_rest))
        await users[0].until(self.checkers.idle_is_free, "idle is free")
        self.checkers.nothing_lost()

    async def _act(self, situation, user):
        await user.pause(0.5)
        await situation(user)

    async def _keep_a_replica(self):
        while True:
            await asyncio.shield(Replica(self).dead)
            await asyncio.sleep(self.chance.uniform(0, 0.5))

    async def _upheavals(self):
        chance, loop = self.chance, self.loop
        while (
            self.faults.upheaval and loop.time() + (wait := chance.expovariate(self.faults.upheaval)) < self.calm_from
        ):
            await asyncio.sleep(wait)
            replicas = [each for each in self.processes if isinstance(each, Replica) and not each.dead.done()]
            kind = chance.choice(["rebalance", "drain", "outage", "partitions", "deleted resumes"])
            self.count(kind)
            if kind == "outage":
                service = chance.choice(list(self.down_until))
                self.down_until[service] = loop.time() + chance.uniform(0.1, 2) * self.dead_after
            elif kind == "partitions":
                self.cluster.create_topic(lane := chance.choice([PROCESS, ROUTER]), len(self.cluster.topics[lane]) + 1)
            elif kind == "deleted resumes":
                for partition, log in enumerate(self.cluster.topics[lane := chance.choice([PROCESS, ROUTER])]):
                    self.cluster.delete_before(lane, partition, log.end)
            elif replicas and kind == "drain":
                chance.choice(replicas).drain()
            elif replicas:
                replica = chance.choice(replicas)
                replica.broker.evict()
                loop.call_later(chance.uniform(0, 0.3), replica.rejoin)
        await asyncio.sleep(max(0.0, self.calm_from - loop.time()))
        self.faults = Faults(crash_at=self.faults.crash_at)


class _Lazy:
    def __init__(self, describe):
        self._describe = describe

    def __str__(self):
        return str(self._describe())


def simulate(seed, *, situations=None, faults=None, logs=False):
    """Raises Violation, or whatever a worker raised. The same arguments give the same run, to the operation."""
    logging = structlog.get_config()
    if not logs:
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    try:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            world = World(runner.get_loop(), seed, situations, faults)
            runner.run(world.run())
    finally:
        structlog.configure(**logging)
    return world
