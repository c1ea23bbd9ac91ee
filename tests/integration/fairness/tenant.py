"""One workspace of a test's own, on a fleet that other tests may share."""

import json
import time
import uuid
from contextlib import contextmanager

import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from pymongo import MongoClient

import headrace
from headrace.model.controls import limits_id, workflow_id
from headrace.model.topics import ROUTER
from tests.support import wait_for
from tests.support.processes import run_cli

APP = "tests.apps.tenants:app"
UNLIMITED = {"throttle__soft": "unlimited", "throttle__hard": "unlimited"}
PATIENT = {**UNLIMITED, "delivery__dead_after_seconds": 15}
# Workers act on controls that are at most 0.2 s old.
_CONTROLS_SECONDS = 0.25


@contextmanager
def tenants(fleet):
    """Gives a function that makes a new workspace."""
    with headrace.Client(fleet.settings) as client, MongoClient(fleet.settings.mongo.uri) as mongo:
        yield lambda: Tenant(fleet, client, mongo[fleet.settings.mongo.database])


class Tenant:
    def __init__(self, fleet, client, database):
        self.fleet, self.client, self.database = fleet, client, database
        self.name = f"w{uuid.uuid4().hex[:8]}"
        self._started = 0

    def start(self, workflow, input=None, **options):
        options.setdefault("run_id", self._ids(1)[0])
        return self.client.start(workflow, input, workspace=self.name, **options)

    def start_many(self, workflow, count, input=None, **options):
        ids = self._ids(count)
        return self.client.start_many(workflow, [input] * count, workspace=self.name, run_ids=ids, **options)

    def start_in_order(self, workflow, count, input=None):
        """On one partition, so that they arrive as they were sent."""
        return [self.start(workflow, input, key=self.name) for _ in range(count)]

    def start_at_times(self, workflow, times_ms):
        """As a producer did at those times."""
        kafka, ids = self.fleet.settings.kafka, self._ids(len(times_ms))
        producer = Producer({"bootstrap.servers": kafka.bootstrap_servers})
        for run_id, time_ms in zip(ids, times_ms, strict=True):
            message = json.dumps({"workspace": self.name, "workflow": workflow, "run_id": run_id})
            producer.produce(f"{kafka.topic_prefix}WorkFlow", message, key=run_id, timestamp=time_ms)
        assert producer.flush(60) == 0
        return [self.run(run_id) for run_id in ids]

    def run(self, run_id):
        return self.client.run(run_id, workspace=self.name)

    def limit(self, **limits):
        self._control(limits_id(self.name), limits)

    def switch(self, workflow, **switches):
        self._control(workflow_id(workflow, self.name), switches)

    def cli(self, *args, **options):
        finished = run_cli(*args, settings=self.fleet.settings, **options)
        _let_workers_see_controls()
        return finished

    def count(self, status=None, **where):
        return self.database.runs.count_documents(
            {"workspace": self.name, **({"status": status} if status else {}), **where}
        )

    def wait_count(self, count, status=None, timeout=90, **where):
        def statuses():
            return list(
                self.database.runs.aggregate([{"$match": {"workspace": self.name}}, {"$sortByCount": "$status"}])
            )

        wait_for(
            lambda: self.count(status, **where) == count, timeout, what=lambda: f"{count} {status} in {statuses()}"
        )

    def entries(self, event=None, **fields):
        return self.fleet.ledger.entries(event, workspace=self.name, **fields)

    def did(self, event):
        """The ids of the runs that recorded this event, in order."""
        return [entry["run"] for entry in self.entries(event)]

    def wait(self, event, count=1, **fields):
        return self.fleet.ledger.wait(event, count, workspace=self.name, **fields)

    def gate(self, name="gate"):
        return f"{self.name}-{name}"

    def open(self, name="gate"):
        self.fleet.ledger.open_gate(self.gate(name))

    def most_at_once(self):
        """By the ledger. A step that a kill cut short is inside until its run leaves."""
        inside, most = set(), 0
        for entry in self.entries():
            if entry["event"] == "enter":
                inside.add(entry["run"])
            elif entry["event"] == "exit":
                inside.discard(entry["run"])
            most = max(most, len(inside))
        return most

    def wait_tickets(self, count, key="k"):
        """Until that many runs hold or want the lock."""
        wait_for(
            lambda: (
                (lock := self.client.locks.get(key, workspace=self.name)) and len(lock.holders) + lock.waiting == count
            )
        )

    def wait_unlocked(self):
        ours = {"$regex": f"^{self.name}/"}
        wait_for(
            lambda: not (self.database.locks.find_one({"_id": ours}) or self.database.tickets.find_one({"lock": ours}))
        )

    def redirects(self):
        """The run id and the `x-redirect-reason` of each of its messages on the Router topic."""
        kafka = self.fleet.settings.kafka
        topic, count = kafka.topic_prefix + ROUTER, self.fleet.settings.partitions_for(ROUTER)
        group = {"group.id": f"{topic}.reader", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer({"bootstrap.servers": kafka.bootstrap_servers, "fetch.wait.max.ms": 10, **group})
        consumer.assign([TopicPartition(topic, partition, 0) for partition in range(count)])
        found, ended = [], set()
        while len(ended) < count:
            record = consumer.poll(60)
            if record.error():
                assert record.error().code() == KafkaError._PARTITION_EOF
                ended.add(record.partition())
            elif (message := json.loads(record.value())).get("workspace") == self.name:
                found.append((message["run_id"], dict(record.headers() or ()).get("x-redirect-reason", b"").decode()))
        consumer.close()
        return found

    def _ids(self, count):
        self._started += count
        return [f"r{number:05}" for number in range(self._started - count, self._started)]

    def _control(self, identity, fields):
        change = {"$set": {**fields, "changed": round(time.time() * 1000), "v": 1}}
        self.database.controls.update_one({"_id": identity}, change, upsert=True)
        _let_workers_see_controls()


def _let_workers_see_controls():
    time.sleep(_CONTROLS_SECONDS)


def ids(runs):
    return [run.id for run in runs]


def finish(runs):
    return [run.result(90) for run in runs]


def reach(run, status):
    """Its description, once it has this status."""
    return wait_for(
        lambda: (seen := run.describe()).status == status and seen, what=lambda: f"{status}: {run.describe()}"
    )


def failure_of(run):
    with pytest.raises(headrace.RunFailed) as failed:
        run.result(90)
    return failed.value
