"""Peak memory of `headrace start --from` for a million lines, beside a tenth as many."""

import argparse
import sys
import time

from confluent_kafka import Consumer, TopicPartition

from benchmarks.processes import BenchmarkError, Child, PeakMemory
from benchmarks.results import Results
from benchmarks.services import Namespace, namespace, services


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lines", type=int, default=1_000_000, help="lines in the larger file")


def run(results: Results, lines: int = 1_000_000) -> None:
    with services() as on, namespace(on) as space:
        _start(space, 1)  # It creates the topics.
        small_mb, _ = _start(space, lines // 10)
        large_mb, seconds = _start(space, lines)
        if (stored := _records(space)) != (sent := 1 + lines // 10 + lines):
            raise BenchmarkError(f"{sent:,} starts were sent, and Kafka has {stored:,}")
    print(f"{lines // 10:>9,} lines: {small_mb:.0f} MB at the peak")
    print(
        f"{lines:>9,} lines: {large_mb:.0f} MB at the peak, {lines / seconds:,.0f} a second, checked and acknowledged"
    )
    print(f"Ten times the lines take {large_mb / small_mb:.2f} times the memory (target: flat)")
    results.save(lines=lines, peak_mb=large_mb, tenth_peak_mb=small_mb, starts_per_second=lines / seconds)


def _start(space: Namespace, lines: int) -> tuple[float, float]:
    """The command's peak memory, and its time from launch to exit."""
    file = space.directory / f"{lines}.jsonl"
    with file.open("w") as text:
        text.writelines(f'{{"order": {index}, "of": {lines}, "sku": "A-{index % 977}"}}\n' for index in range(lines))
    command = [sys.executable, "-m", "headrace", "start", "import_order", "--from", file]
    began = time.monotonic()
    with Child(command, file.with_suffix(".log"), space.environment) as child, PeakMemory(child.pid, 0.05) as memory:
        if child.process.wait():
            raise child.failure("failed")
        return memory.peak_mb, time.monotonic() - began


def _records(space: Namespace) -> int:
    topic = f"{space.prefix}WorkFlow-Batch"
    consumer = Consumer({"bootstrap.servers": space.addresses.bootstrap_servers, "group.id": f"{space.prefix}count"})
    try:
        partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
        return sum(consumer.get_watermark_offsets(TopicPartition(topic, index), timeout=30)[1] for index in partitions)
    finally:
        consumer.close()
