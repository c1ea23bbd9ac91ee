"""A fleet of real workers, with a client and direct views of Kafka and MongoDB."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count

from confluent_kafka import OFFSET_BEGINNING, Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, OffsetSpec
from pymongo import MongoClient

import headrace
from headrace.model.topics import DEAD_LETTER, MAIN, kafka_group
from tests.support import wait_for
from tests.support.processes import changed

APP = "tests.apps.faults:app"
PATIENCE = 120
# The shortest session that a stock broker allows, so that a dead member's partitions move soon.
SHORT_SESSION = {"session.timeout.ms": 6000}
# For tests in which no worker should be declared dead, however loaded the machine is.
NO_DEATHS = {"delivery__dead_after_seconds": 30}


class Rig(ExitStack):
    def __init__(self, fleet):
        super().__init__()
        self.fleet, self.ledger, self.settings = fleet, fleet.ledger, fleet.settings
        self._kafka = {"bootstrap.servers": self.settings.kafka.bootstrap_servers, "log_level": 0}
        self.admin = AdminClient(self._kafka)
        self.client = self.connect()
        self.database = self.enter_context(MongoClient(self.settings.mongo.uri))[self.settings.mongo.database]

    def connect(self, **overrides):
        return self.enter_context(headrace.Client(changed(self.settings, **overrides)))

    def worker(self, *args, app=APP, **options):
        if options.get("kafka__group_protocol") != "consumer":
            options.setdefault("kafka__options", SHORT_SESSION)
        return self.fleet.start(app, *args, **options)

    def workers(self, number, *args, **options):
        started = [self.worker(*args, ready=False, **options) for _ in range(number)]
        return [worker.wait_ready() for worker in started]

    def events(self, event):
        return [entry for worker in self.fleet.workers for entry in worker.events(event)]

    def executions(self, event):
        """Per run, how often the ledger saw that event."""
        return Counter(entry["run"] for entry in self.ledger.entries(event))

    def count(self, **fields):
        return self.database.runs.count_documents(fields)

    def wait_completed(self, number, **fields):
        wait_for(
            lambda: self.count(status="COMPLETED", **fields) >= number,
            PATIENCE,
            what=lambda: f"{number} runs: {Counter(head['status'] for head in self.database.runs.find(fields))}",
            interval=0.2,
        )

    @contextmanager
    def load(self, workflow="quick", input=None, per_second=40):
        """Start runs steadily inside the `with`. Gives the growing list of their ids."""
        ids, stop = [], threading.Event()

        def send():
            for batch in count():
                names = [f"load-{batch}-{number}" for number in range(per_second // 10)]
                ids.extend(names)
                self.client.start_many(workflow, [input] * len(names), run_ids=names)
                if stop.wait(0.1):
                    return

        sender = threading.Thread(target=send)
        sender.start()
        try:
            yield ids
        finally:
            stop.set()
            sender.join()

    def topic(self, lane=MAIN):
        return self.settings.kafka.topic_prefix + lane

    def produce(self, *values, lane=MAIN, **options):
        """Write bytes as a producer in any language might."""
        producer, errors = Producer({**self._kafka, "message.max.bytes": 2_000_000}), []
        for value in values:
            producer.produce(self.topic(lane), value, on_delivery=lambda error, _: errors.append(error), **options)
        producer.flush(PATIENCE)
        assert errors == [None] * len(values)

    def partitions(self, lane=MAIN):
        listed = self.admin.list_topics(self.topic(lane), timeout=PATIENCE).topics[self.topic(lane)].partitions
        return [TopicPartition(self.topic(lane), index) for index in sorted(listed)]

    def ends(self, lane=MAIN):
        answers = self.admin.list_offsets({each: OffsetSpec.latest() for each in self.partitions(lane)})
        return {each.partition: answer.result().offset for each, answer in answers.items()}

    def commits(self, lane=MAIN):
        group = kafka_group(lane, self.settings.kafka.topic_prefix)
        answer = self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group]
        return {each.partition: max(0, each.offset) for each in answer.result().topic_partitions}

    def lag(self, lane=MAIN):
        committed = sum(self.commits(lane).values())
        return sum(self.ends(lane).values()) - committed

    def wait_drained(self, lane=MAIN):
        wait_for(lambda: self.lag(lane) == 0, PATIENCE, what=f"no LAG on {lane}", interval=0.2)

    def wait_shared(self, workers, partitions, lane=MAIN):
        """Until those workers have all the partitions between them, evenly."""

        def even():
            shares = [worker.metric("headrace_lane_partitions", lane=lane) for worker in workers]
            return sum(shares) == partitions and max(shares) - min(shares) <= 1

        wait_for(even, PATIENCE, what=f"{len(workers)} workers to share {partitions} partitions", interval=0.3)

    def grow(self, partitions, *lanes):
        growth = [NewPartitions(self.topic(lane), partitions) for lane in lanes]
        for answer in self.admin.create_partitions(growth).values():
            answer.result()

    def dead_letters(self, **headers):
        """Those with these headers, named without `x-`. Each is its headers, and its bytes as `value`."""
        total, letters = sum(self.ends(DEAD_LETTER).values()), []
        consumer = Consumer({**self._kafka, "group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 10})
        consumer.assign([TopicPartition(p.topic, p.partition, OFFSET_BEGINNING) for p in self.partitions(DEAD_LETTER)])
        for _ in range(total):
            message = consumer.poll(PATIENCE)
            named = {name[2:].replace("-", "_"): text.decode(errors="replace") for name, text in message.headers()}
            letters.append({**named, "value": message.value()})
        consumer.close()
        return [letter for letter in letters if headers.items() <= letter.items()]

    def wait_dead_letter(self, **headers):
        return wait_for(lambda: self.dead_letters(**headers), PATIENCE, what=f"the letter {headers}", interval=0.3)[0]

    def deliver(self, workflow, run_id, attempt, input="null"):
        """Start a run as if it had been delivered before."""
        value = f'{{"workflow": "{workflow}", "run_id": "{run_id}", "input": {input}}}'
        self.produce(value.encode(), headers={"x-delivery-attempt": str(attempt)})
        return self.client.run(run_id)


def once_each(runs):
    return Counter(getattr(run, "run_id", run) for run in runs)


def failure_of(run):
    try:
        result = run.result(PATIENCE)
    except headrace.RunFailed as failed:
        return failed
    raise AssertionError(f"{run} completed with {result!r}")
