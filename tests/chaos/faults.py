"""The faults. Each does its harm, undoes it, and returns once the part that it harmed is whole again."""

import signal
import subprocess
import time
from contextlib import suppress

from confluent_kafka.admin import NewPartitions
from pymongo.errors import PyMongoError

from headrace.model import topics
from tests.chaos.cluster import Kill

REPLICAS = 3

_CATCH_UP_SECONDS = 90
_CAUGHT_UP_RUNS = 600


class Faults:
    """What a fault returns goes in the report."""

    def __init__(self, cluster, load, outage_seconds):
        self._cluster = cluster
        self._stack = cluster.stack
        self._load = load
        self._outage_seconds = outage_seconds
        self._dead_after = cluster.settings.delivery.dead_after_seconds

    def sigkill(self, random):
        cluster = self._cluster
        replica = self._busy_replica(random)
        owned = {"owner": {"$in": cluster.owners_of(replica)}}
        cluster.excuse(replica)
        at = time.time()
        replica.kill()
        # In a list, because finding none is an answer too.
        (heads,) = cluster.until(lambda: [list(cluster.database.runs.find(owned, {"epoch": 1}))], "the orphans")
        cluster.kills.append(Kill(at, {head["_id"]: head["epoch"] for head in heads}))
        cluster.sleep(0.5)
        cluster.wait_for_replicas()
        return {"orphans": len(heads)}

    def sigkill_alone(self, random):
        """With no other fault until its orphans run again, so that the time is the fleet's own."""
        # Orphans would wait behind the backlog of earlier faults.
        give_up = time.monotonic() + _CATCH_UP_SECONDS
        self._cluster.until(
            lambda: self._load.heads - self._cluster.ended < _CAUGHT_UP_RUNS or time.monotonic() > give_up, "a calm"
        )
        outcome = self.sigkill(random)
        kill = self._cluster.kills[-1]
        self._cluster.until(lambda: kill.seconds is not None or not kill.orphans, "the orphans to run again")
        return outcome

    def sigstop(self, random):
        replica = self._busy_replica(random)
        seconds = self._dead_after * random.uniform(1.3, 1.8)
        replica.freeze()
        try:
            self._cluster.excuse(replica, until=time.time() + seconds)
            self._cluster.sleep(seconds)
        finally:
            replica.thaw()
        self._cluster.wait_for_replicas()
        return {"frozen_seconds": round(seconds, 1)}

    def sigterm(self, random):
        replica = self._busy_replica(random)
        self._cluster.add_replica()
        return self._retire(replica)

    def add_and_remove_replica(self, random):
        self._cluster.add_replica()
        self._cluster.wait_for_replicas()
        return self._retire(self._busy_replica(random))

    def exhaust_memory(self, random):
        cluster = self._cluster
        before = len(cluster.killed_by_memory)
        self._load.add_hog()
        cluster.until(lambda: len(cluster.killed_by_memory) > before, "the hog to exhaust a replica's memory")

    def kill_broker(self, random):
        broker = random.choice(self._stack.kafka)
        broker.kill()
        self._cluster.sleep(random.uniform(1, self._dead_after / 2))
        broker.start(wait=False)
        self._cluster.wait_for_kafka()
        return {"broker": broker.name}

    def step_down(self, random):
        cluster = self._cluster
        primary = cluster.wait_for_mongo()

        def stepped_down():
            admin = cluster.members[primary].admin
            if admin.command("hello")["isWritablePrimary"]:
                admin.command("replSetStepDown", 6, secondaryCatchUpPeriodSecs=5)
            return True

        cluster.until(stepped_down, "the primary to step down")
        return {"from": primary.name, "to": cluster.wait_for_mongo().name}

    def kill_primary(self, random):
        primary = self._cluster.wait_for_mongo()
        primary.kill()
        self._cluster.sleep(random.uniform(1, 5))
        primary.start(wait=False)
        return {"from": primary.name, "to": self._cluster.wait_for_mongo().name}

    def cut_connections(self, random):
        """Writes are held up after the leader has applied them, so that no replica can know their outcome."""
        cluster = self._cluster
        primary = cluster.wait_for_mongo()
        followers = [*(each for each in self._stack.mongo if each is not primary), random.choice(self._stack.kafka)]
        writing = {"appName": "headrace", "command.writeConcern": {"$exists": True}, "active": True}
        held_up = []
        for server in followers:
            server.send_signal(signal.SIGSTOP)
        try:
            cluster.sleep(0.7)
            with suppress(PyMongoError):
                held_up = list(cluster.members[primary].admin.aggregate([{"$currentOp": {}}, {"$match": writing}]))
            for replica in list(cluster.replicas):
                # One that has no heartbeat yet may not have loaded the app, whose handler does the cutting.
                if cluster.owners_of(replica):
                    replica.process.send_signal(signal.SIGUSR1)
            cluster.sleep(0.3)
        finally:
            for server in followers:
                server.send_signal(signal.SIGCONT)
        return {"mongodb_writes_cut": len(held_up)}

    def add_partitions(self, random):
        lane = random.choice([topics.MAIN, topics.PROCESS, topics.CONTROL, topics.ROUTER])
        topic, admin = self._cluster.settings.kafka.topic_prefix + lane, self._cluster.admin()

        def count():
            return len(admin.list_topics(topic, timeout=10).topics[topic].partitions)

        def grown():
            return count() >= wanted or admin.create_partitions([NewPartitions(topic, wanted)])[topic].result()

        wanted = self._cluster.until(count, f"the partitions of {topic}") + 1
        self._cluster.until(grown, f"{topic} to grow")
        return {"topic": lane, "partitions": wanted}

    def mongodb_gone(self, random):
        self._take_down(self._stack.mongo)
        self._cluster.wait_for_mongo()
        self._outlast_the_dead_time()

    def kafka_gone(self, random):
        self._take_down(self._stack.kafka)
        self._cluster.wait_for_kafka()
        self._outlast_the_dead_time()

    def _take_down(self, servers):
        for server in servers:
            server.kill()
        self._cluster.sleep(self._outage_seconds)
        for server in servers:
            server.start(wait=False)

    def _outlast_the_dead_time(self):
        """A worker wrongly taken for dead shows now, before the next fault can excuse it."""
        self._cluster.wait_for_replicas()
        self._cluster.sleep(self._dead_after + 1)

    def _busy_replica(self, random):
        cluster = self._cluster

        def busy():
            owners = set(cluster.database.runs.distinct("owner", {"owner": {"$gt": ""}}, hint="owned"))
            return [each for each in cluster.replicas if each.alive and owners.intersection(cluster.owners_of(each))]

        chance = random.random()
        candidates = cluster.until(busy, "a replica that owns a run")
        return candidates[int(chance * len(candidates))]

    def _retire(self, replica):
        cluster = self._cluster
        cluster.replicas.remove(replica)
        began = time.monotonic()
        replica.terminate(wait=False)

        def exited():
            with suppress(subprocess.TimeoutExpired):
                return [replica.wait(0)]

        (code,) = cluster.until(exited, "a replica to drain")
        seconds = round(time.monotonic() - began, 1)
        if seconds >= cluster.settings.drain_seconds:
            cluster.cut_short.update(cluster.owners_of(replica))
        cluster.wait_for_replicas()
        return {"exit_code": code, "drain_seconds": seconds}
