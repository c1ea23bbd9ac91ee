"""The consumers of the plain pattern and the bare protocol. They print one byte for each result that is stored."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from pymongo.database import Database

from benchmarks.services import durable_database
from benchmarks.workloads import WORKLOADS, Value, advance, blocking_step, combine

PARTITIONS = 10
Store = Database[dict[str, Any]]


class Message(msgspec.Struct):
    id: str
    workload: str
    value: Value | None = None
    signal: int | None = None


def plain(database: Store, messages: Sequence[Message]) -> int:
    """One message at a time, and one write for each change of state."""
    (message,) = messages
    runs, key, workload = database.runs, {"_id": message.id}, WORKLOADS[message.workload]
    if message.signal is not None:
        waiting = runs.find_one(key)
        assert waiting, "a signal is in its start's partition, so it comes second"
        result = advance(waiting["state"], message.signal)
    else:
        assert message.value
        result = message.value
        runs.insert_one({**key, "status": "RUNNING", "input": result})
        branches = []
        # One thread has no concurrency: `all` takes its branches in turn, and the first branch wins a `race`.
        for index in range(1 if workload.shape == "race" else workload.steps):
            result = blocking_step(message.value if workload.shape == "all" else result, index, workload.wait_seconds)
            branches.append(result)
            field = f"branches.{index}" if workload.shape == "all" else "state"
            runs.update_one(key, {"$set": {field: result, "step": index}})
        if workload.shape == "order":
            return 0
        if workload.shape == "all":
            result = combine(branches)
    runs.update_one(key, {"$set": {"status": "COMPLETED", "result": result}})
    return 1


def bare(database: Store, messages: Sequence[Message]) -> int:
    """A batch in lockstep: insert the heads, insert a journal entry per step with the end in the last, release."""
    encode = msgspec.json.encode
    steps = WORKLOADS[messages[0].workload].steps
    ids = [message.id for message in messages]
    values = [message.value or {} for message in messages]
    head = {"status": "RUNNING", "owner": "bare", "epoch": 1, "mail": 0}
    database.runs.insert_many(
        [{"_id": run, **head, "input": encode(value)} for run, value in zip(ids, values, strict=True)], ordered=False
    )
    for index in range(max(steps, 1)):
        if steps:
            values = [advance(value, index) for value in values]
        entry = {"epoch": 1, "end": index >= steps - 1}
        database.journal.insert_many(
            [
                {"_id": f"{run}/{index:04}", **entry, "result": encode(value)}
                for run, value in zip(ids, values, strict=True)
            ],
            ordered=False,
        )
    release = {"$set": {"status": "COMPLETED"}, "$unset": {"owner": ""}, "$inc": {"epoch": 1}}
    return database.runs.update_many({"_id": {"$in": ids}, "epoch": 1, "mail": 0}, release).matched_count


class Pattern(NamedTuple):
    handle: Callable[[Store, Sequence[Message]], int]
    threads: int
    batch: int


PATTERNS = {"plain": Pattern(plain, PARTITIONS, 1), "bare": Pattern(bare, 2, 500)}


def consume(pattern: Pattern, thread: int, servers: str, topic: str, database: Store) -> None:
    options = {"group.id": topic, "enable.auto.offset.store": False, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": servers, **options})
    consumer.assign(
        [TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(thread, PARTITIONS, pattern.threads)]
    )
    decode = msgspec.json.Decoder(Message).decode
    try:
        while True:
            if (first := consumer.poll(1)) is None:
                continue
            records = [first, *(consumer.consume(pattern.batch - 1, 0) if pattern.batch > 1 else ())]
            finished = pattern.handle(database, [decode(record.value() or b"") for record in records])
            for record in {record.partition(): record for record in records}.values():
                consumer.store_offsets(record)
            os.write(sys.stdout.fileno(), b"." * finished)
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    name, servers, topic, uri, database_name = sys.argv[1:]
    store = durable_database(uri, database_name)
    for number in range(PATTERNS[name].threads):
        threading.Thread(target=consume, args=(PATTERNS[name], number, servers, topic, store)).start()
