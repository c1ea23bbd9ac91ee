"""One simulation: services, replicas that are restarted when they die, users, faults and checkers."""

import asyncio
import hashlib
import random
from collections import Counter
from contextlib import contextmanager
from functools import cache
from logging import getLogger

import structlog

from headrace.engine.replay.interface import Close
from headrace.fleet.runs.containment import contained
from headrace.model.settings import Settings
from headrace.model.topics import LANES, PROCESS, ROUTER, TOPICS
from headrace.sdk.catalog import Catalog
from headrace.store.schema import INDEXES, RUNS
from headrace.store.store import Store
from headrace.testing.memory_cluster import MemoryCluster
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.virtual_loop import VirtualLoop
from tests.simulation.app import app
from tests.simulation.checkers import Checkers
from tests.simulation.faults import Faults, FaultyBroker, FaultyDatabase
from tests.simulation.head_changes import RecordedHeads
from tests.simulation.ledger import Ledger
from tests.simulation.origins import ORDERS
from tests.simulation.processes import Replica
from tests.simulation.situations import SITUATIONS
from tests.simulation.users import User
from tests.simulation.violations import Lazy, Violation

FAULTY_SECONDS = 10.0
_SETTLING_SECONDS = 0.7


@cache
def _settings(max_in_flight, max_in_flight_mb, delay_is_set):
    delivery = {"max_attempts": 4, "dead_after_seconds": 1.5} | ({"retry_seconds": 0.1} if delay_is_set else {})
    return Settings(
        delivery=delivery, max_in_flight=max_in_flight, max_in_flight_mb=max_in_flight_mb, drain_seconds=0.5
    )


class World:
    def __init__(self, loop, seed, situations=None, faults=None):
        self.loop = loop
        self.chance = chance = random.Random(seed)
        self.settings = _settings(chance.choice([3, 5]), chance.choice([1, 1, 4]), seed % 2 == 1)
        self.dead_after = self.settings.delivery.dead_after_seconds
        self.catalog = Catalog(app)
        self.server = MemoryServer(loop)
        self.heads = self.server.collections[RUNS] = RecordedHeads()
        self.cluster = MemoryCluster(chance.randint(1, 3), loop)
        self.store = Store(MemoryDatabase(self.server))
        self.checkers = Checkers(self)
        self.ledger = Ledger(self)
        self.situations = situations or chance.sample(SITUATIONS, 2)
        self.faults = faults or Faults.drawn(chance)
        self.calm_from = FAULTY_SECONDS
        self.down_until = {FaultyDatabase: 0.0, FaultyBroker: 0.0}
        self.quiet_has_ended = asyncio.Event()
        self.processes = []
        # The names of workers that have died or frozen.
        self.lost_owners = set()
        self.writes = 0
        # What a situation drew, for whoever reads a failure.
        self.notes = []
        self._disturbed_until = 0.0
        self.counts = Counter()
        self._history = hashlib.blake2b()
        self._failure = loop.create_future()

    @property
    def fingerprint(self):
        """Of every operation, with its time and its process."""
        return self._history.hexdigest()[:16]

    @property
    def replicas(self):
        return [each for each in self.processes if isinstance(each, Replica) and not each.dead.done()]

    def trace(self, process, operation):
        self._history.update(f"{self.loop.time()} {process.name} {operation.name} {operation.target}".encode())

    def count(self, fault):
        self.counts[fault] += 1

    def faulted(self, error):
        if not self._failure.done():
            self._failure.set_exception(error)

    @contextmanager
    def checking(self):
        """The product must not get the chance to catch a violation."""
        try:
            yield
        except Violation as violation:
            self.faulted(violation)

    def disturb(self, seconds):
        """For so long, something from the past may yet take effect."""
        self._disturbed_until = max(self._disturbed_until, self.loop.time() + seconds + _SETTLING_SECONDS)

    def later(self, seconds, effect, *arguments):
        self.disturb(seconds)
        self.loop.call_later(seconds, effect, *arguments)

    def is_calm(self):
        """Whether every message has been handled, and no copy or late write is on its way."""
        unread = (offsets for lane in (*LANES, ORDERS) for offsets in self.cluster.unread(lane).values())
        return self.loop.time() >= self._disturbed_until and not any(unread)

    def lose(self, *processes):
        self.lost_owners.update(each.executor.lease.owner for each in processes)

    def apply(self, operation, items=None):
        items = operation.items if items is None else items
        result = operation.apply(items)
        with self.checking():
            if operation.name == "insert" and operation.target == "journal":
                self.checkers.recorded_once([each for i, each in enumerate(items) if i not in result.duplicates])
            elif operation.name == "commit":
                self.checkers.nothing_lost()
            elif operation.target == "runs":
                self.checkers.never_stuck()
                self.checkers.bounded()
            self.checkers.as_declared()
        return result

    async def run(self):
        self.server.prepare(INDEXES)
        for name in (*(topic.name for topic in TOPICS), ORDERS):
            self.cluster.create_topic(name)
        replicas = [self._keep_a_replica() for _ in range(self.chance.choice([1, 2, 2, 2, 3]))]
        everything = [asyncio.create_task(each) for each in (self._live(), self._upheavals(), *replicas)]
        await asyncio.wait([self._failure, everything[0]], return_when=asyncio.FIRST_COMPLETED)
        for process in self.processes:
            process.end()
            for run in process.executor.runs.active.values():
                contained(run.execution, Close(), 0)
        (self._failure if self._failure.done() else everything[0]).result()

    async def _live(self):
        users = [User(self, f"{each.__name__}-{index}") for index, each in enumerate(self.situations)]
        await asyncio.gather(*map(self._act, self.situations, users))
        self.faults = Faults()
        await users[0].until(lambda: not self.checkers.at_rest(), "never stuck", Lazy(self.checkers.at_rest))
        await users[0].until(lambda: not self.checkers.still_held(), "idle is free", Lazy(self.checkers.still_held))
        self.checkers.nothing_lost()
        self.checkers.as_declared()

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
            replicas = self.replicas
            kind = chance.choice(["rebalance", "drain", "outage", "partitions", "deleted resumes"])
            self.count(kind)
            if kind == "outage":
                service = chance.choice(list(self.down_until))
                seconds = chance.uniform(0.1, 2) * self.dead_after
                self.down_until[service] = loop.time() + seconds
                self.disturb(seconds)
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
                self.later(chance.uniform(0, 0.3), replica.rejoin)
        await asyncio.sleep(max(0.0, self.calm_from - loop.time()))
        self.faults = Faults(crash_at=self.faults.crash_at)


def simulate(seed, *, situations=None, faults=None, logs=False):
    """Raises Violation if a guarantee is broken. The same arguments give the same run, to the operation."""
    logging = structlog.get_config()
    if not logs:
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
        getLogger("headrace").disabled = True
    try:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            world = World(runner.get_loop(), seed, situations, faults)
            runner.run(world.run())
    except Exception as error:
        for note in world.notes:
            error.add_note(str(note))
        raise
    finally:
        structlog.configure(**logging)
        getLogger("headrace").disabled = False
    return world
