"""What every Broker does. Each test runs in memory and on Kafka."""

import asyncio

import pytest
import uvloop

from headrace.broker.kafka import KafkaBroker
from headrace.model.records import Outgoing, Position, SendFailure
from headrace.model.topics import MAIN, user_lane
from headrace.testing import virtual_loop
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster

PARTITIONS = 4


@pytest.fixture(params=["memory", "kafka"])
def run(request):
    """Runs `scenario(connect)`, where each `connect()` is another process's broker."""
    if request.param == "memory":
        cluster = MemoryCluster(PARTITIONS)
        create, runner = lambda: MemoryBroker(cluster), virtual_loop.run
    else:
        sizes = {"default": 1, MAIN: PARTITIONS}
        settings = request.getfixturevalue("settings").model_copy(update={"partitions": sizes})
        create, runner = lambda: KafkaBroker(settings), uvloop.run

    async def main(scenario):
        brokers = []

        def connect():
            brokers.append(create())
            return brokers[-1]

        try:
            async with asyncio.timeout(90):
                await connect().ensure_topics()
                await scenario(connect)
        finally:
            await asyncio.gather(*(broker.close() for broker in brokers))

    return lambda scenario: runner(main(scenario))


def subscribe(broker, **options):
    return broker.subscribe(MAIN, on_assignment=lambda: None, on_loss=lambda *_: None, **options)


async def take(source, count):
    records = []
    while len(records) < count:
        records += await source.read(count - len(records))
    return records


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_records_keep_their_content_order_and_partition(run):
    async def scenario(connect):
        broker = connect()
        keys = [b"a", b"ab", b"abc", b"abcd", b"order-17", "größe".encode()]
        outgoing = [Outgoing(MAIN, key, key * 2, {"h": key}, 1_700_000_000_000) for key in keys * 2]
        positions = await broker.send(outgoing)
        reference = MemoryCluster(PARTITIONS)
        reference.create_topic(MAIN)
        assert positions == [reference.append(record) for record in outgoing]
        assert await broker.offsets(MAIN) == await broker.unread(MAIN) == reference.offsets(MAIN)
        assert await broker.unread(user_lane("absent")) == {}

        records = await take(subscribe(broker), len(outgoing))
        read = {
            Position(r.partition, r.offset): Outgoing(r.lane, r.key, r.value, r.headers, r.timestamp_ms)
            for r in records
        }
        assert read == dict(zip(positions, outgoing, strict=True))
        assert sorted(read, key=lambda position: position.partition) == sorted(read)

        large, small = await broker.send([Outgoing(MAIN, b"a", bytes(1_100_000)), Outgoing(MAIN, b"a", None)])
        assert isinstance(large, SendFailure) and large.too_large
        assert isinstance(small, Position)

    run(scenario)


def test_the_next_member_starts_after_what_was_done(run):
    async def scenario(connect):
        broker = connect()
        positions = await broker.send([Outgoing(MAIN, b"k", b"%d" % n) for n in range(6)])
        partition = positions[0].partition
        first = subscribe(broker, first_offsets={partition: 1})
        records = await take(first, 5)
        assert [record.offset for record in records] == [1, 2, 3, 4, 5]
        first.done(records[:2])
        await first.close()
        assert (await broker.unread(MAIN))[partition] == range(3, 6)
        again = await take(subscribe(connect(), first_offsets={partition: 1}), 3)
        assert [record.value for record in again] == [b"3", b"4", b"5"]

    run(scenario)


def test_a_new_member_takes_half_and_gets_what_was_not_done(run):
    async def scenario(connect):
        broker = connect()
        await broker.send([Outgoing(MAIN, b"%d" % n, b"") for n in range(40)])
        first = subscribe(broker)
        records = await take(first, 40)
        assert (first.joined, first.alive, first.partition_count) == (True, True, PARTITIONS)
        second = subscribe(connect())
        await until(lambda: len(first.partitions) == len(second.partitions) == 2)
        moved = [record for record in records if not first.owns(record)]
        taken = second.partitions
        assert {record.partition for record in moved} == taken
        first.done(records)
        redelivered = await take(second, len(moved))
        assert {record.key for record in redelivered} == {record.key for record in moved}
        await first.close()
        assert {partition for partition, left in (await broker.unread(MAIN)).items() if left} == taken

    run(scenario)
