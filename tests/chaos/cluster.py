"""The cluster under test: its servers' health, its replicas, and a record of the harm done to them."""

import threading
import time
from contextlib import ExitStack, suppress

import psutil
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from pymongo import MongoClient
from pymongo.errors import PyMongoError

from headrace.stack.server import HOST
from tests.chaos.load import APP

# The harness plays the kernel: it kills a replica that passes its pod's limit.
POD_MEMORY_BYTES = 700 * 2**20
_HEAL_SECONDS = 300


class Stopped(Exception):
    """The harness is shutting down."""


class Cluster:
    def __init__(self, stack, fleet):
        self.stack, self.fleet, self.settings = stack, fleet, fleet.settings
        self.replicas = []
        self.stopping = threading.Event()
        self.killed_by_memory = []
        self.kills = []
        self.cut_short = set()
        self.ended = 0
        # Per process id, until when its owner names are excused; and per name, its process and when it was first seen.
        self._harm = {}
        self._owners = {}

    def __enter__(self):
        with ExitStack() as held:
            uri, options = self.settings.mongo.uri, {"appname": "chaos", "heartbeatFrequencyMS": 1000}
            client = held.enter_context(MongoClient(uri, serverSelectionTimeoutMS=3000, **options))
            self.database = client[self.settings.mongo.database]
            self.members = {
                server: held.enter_context(
                    MongoClient(HOST, server.port, directConnection=True, timeoutMS=15_000, **options)
                )
                for server in self.stack.mongo
            }
            for watch in (self._limit_memory, self._follow_owners, self._count_ended):
                thread = threading.Thread(target=watch)
                thread.start()
                held.callback(thread.join)
            held.callback(self.stopping.set)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def sleep(self, seconds):
        if self.stopping.wait(max(0, seconds)):
            raise Stopped

    def until(self, condition, what, interval=0.2):
        deadline = time.monotonic() + _HEAL_SECONDS
        while True:
            with suppress(PyMongoError, KafkaException):
                if value := condition():
                    return value
            assert time.monotonic() < deadline, f"Waited {_HEAL_SECONDS} s for {what}"
            self.sleep(interval)

    def add_replica(self):
        self.replicas.append(self.fleet.start(APP, ready=False, restart=True, env={"PYTHONFAULTHANDLER": 1}))

    def wait_for_replicas(self):
        self.until(lambda: all(each.get("/readyz")[0] == 200 for each in list(self.replicas)), "ready replicas", 0.5)

    def owners_of(self, replica):
        return [owner for owner, (pid, _) in list(self._owners.items()) if pid == replica.pid]

    def excuse(self, replica, until=float("inf")):
        """Note that the replica and its quarantine processes are being harmed."""
        pids = [replica.pid]
        with suppress(psutil.NoSuchProcess):
            pids += [child.pid for child in psutil.Process(replica.pid).children(recursive=True)]
        for pid in pids:
            self._harm[pid] = max(until, self._harm.get(pid, 0))

    @property
    def harmed(self):
        return {owner for owner, (pid, seen) in self._owners.items() if seen <= self._harm.get(pid, 0)}

    def admin(self, servers=None):
        """A new client, which has no memory of brokers that were down."""
        return AdminClient({"bootstrap.servers": servers or self.settings.kafka.bootstrap_servers, "log_level": 0})

    def wait_for_kafka(self):
        def in_sync(broker):
            found = self.admin(f"{HOST}:{broker.port}").list_topics(timeout=3)
            partitions = [each for topic in found.topics.values() for each in topic.partitions.values()]
            brokers = len(self.stack.kafka)
            return len(found.brokers) == brokers and all(len(each.isrs) == brokers for each in partitions)

        # Each is asked itself, because the others take some seconds to miss one that was killed.
        self.until(lambda: all(map(in_sync, self.stack.kafka)), "every broker to be in sync", 1)

    def wait_for_mongo(self):
        """Returns the primary, once the others follow it."""

        def primary():
            hellos = {server: client.admin.command("hello") for server, client in self.members.items()}
            leaders = [server for server, hello in hellos.items() if hello["isWritablePrimary"]]
            followers = sum(bool(hello.get("secondary")) for hello in hellos.values())
            return leaders and followers == len(hellos) - 1 and leaders[0]

        return self.until(primary, "a primary and its secondaries")

    def _limit_memory(self):
        while not self.stopping.wait(0.05):
            for replica in list(self.fleet.workers):
                with suppress(psutil.NoSuchProcess):
                    if replica.alive and psutil.Process(replica.pid).memory_info().rss > POD_MEMORY_BYTES:
                        self.excuse(replica)
                        self.killed_by_memory.append(time.time())
                        replica.kill()

    def _count_ended(self):
        while not self.stopping.wait(4):
            with suppress(PyMongoError):
                # The collection's estimated count is cheaper, but goes wrong when a member is killed.
                self.ended = self.database.runs.count_documents({"ended": {"$gte": 0}}, hint="ended")

    def _follow_owners(self):
        while not self.stopping.wait(0.25):
            with suppress(PyMongoError):
                for worker in self.database.workers.find({}, {"pid": 1}):
                    self._owners.setdefault(worker["_id"], (worker["pid"], time.time()))
                for kill in list(self.kills):
                    kill.look(self.database)


class Kill:
    """A SIGKILL, and how long it took for the last of its orphans to be claimed again."""

    def __init__(self, at, epochs):
        self.at = at
        self.orphans = len(epochs)
        self.seconds = None
        self._waiting = epochs

    def look(self, database):
        if self._waiting:
            # A run whose release was already on its way has ended or is waiting, and is no orphan.
            where = {"_id": {"$in": list(self._waiting)}, "status": {"$in": ["RUNNING", "ENQUEUED"]}}
            heads = database.runs.find(where, {"epoch": 1})
            # Taking a run back raises its epoch once, and claiming it raises it again.
            self._waiting = {h["_id"]: epoch for h in heads if h["epoch"] < (epoch := self._waiting[h["_id"]]) + 2}
            if not self._waiting:
                self.seconds = round(time.time() - self.at, 1)
