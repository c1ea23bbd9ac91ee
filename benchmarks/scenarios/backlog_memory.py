"""A worker's peak memory with a million messages waiting: first at full speed, then with its threads all busy."""

import time
from argparse import ArgumentParser

import msgspec
from confluent_kafka import Producer

from benchmarks.processes import BenchmarkError, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._fleet_app import APP
from benchmarks.scenarios._fleet_load import WORKFLOW
from benchmarks.services import Namespace, namespace, services, worker
from headrace.model.topics import MAIN

TARGET_MB = 300
STEP_SECONDS = {"instant steps": 0, "1 s steps": 1}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--messages", type=int, default=1_000_000, help="the size of the backlog")
    parser.add_argument("--seconds", type=float, default=15, help="how long to watch each worker")


def _fill(space: Namespace, messages: int, step_seconds: float) -> None:
    config = {"bootstrap.servers": space.addresses.bootstrap_servers, "delivery.report.only.error": True}
    errors: list[object] = []
    producer = Producer({**config, "on_delivery": lambda error, _: errors.append(error)})
    for number in range(messages):
        start = {"workflow": WORKFLOW, "run_id": f"run-{number:08}", "input": step_seconds}
        producer.produce(space.prefix + MAIN, msgspec.json.encode(start), f"run-{number:08}")
        if number % 50_000 == 0:
            producer.flush()
    if producer.flush(60) or errors:
        raise BenchmarkError(f"Kafka did not take the whole backlog: {errors[:1]}")


def run(results: Results, messages: int, seconds: float) -> None:
    figures = {}
    with services() as on:
        for name, step_seconds in STEP_SECONDS.items():
            with namespace(on) as space:
                with worker(APP, space) as maker_of_topics:
                    maker_of_topics.process.terminate()
                    maker_of_topics.process.wait()
                _fill(space, messages, step_seconds)
                with worker(APP, space) as child, PeakMemory(child.pid) as memory:
                    time.sleep(seconds)
                    child.check()
                completed, unread = space.count(WORKFLOW), messages - space.database.runs.count_documents({})
            if not completed:
                raise BenchmarkError("the worker completed no run, so its memory says nothing")
            print(
                f"backlog of {messages:,}, {name}: peak {memory.peak_mb:.0f} MB (target: under {TARGET_MB}); "
                f"{completed:,} completed in {seconds:g} s, {unread:,} still in Kafka"
            )
            figures[name] = {"peak_mb": memory.peak_mb, "completed": completed, "unread": unread}
    results.save(messages=messages, seconds=seconds, workers=figures)
