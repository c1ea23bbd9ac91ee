"""Brokers that stand for separate processes, and members that record what they are given."""

import asyncio

from headrace.broker.kafka import KafkaBroker
from headrace.model.records import Outgoing, Position
from headrace.model.topics import MAIN
from tests.support.processes import changed
from tests.support.waiting import wait_for_async

PARTITIONS = 4


class Member:
    def __init__(self, broker, lane, first_offsets):
        self.records, self.losses = [], []
        self.source = broker.subscribe(
            lane,
            on_assignment=lambda: None,
            on_loss=lambda *loss: self.losses.append(loss),
            first_offsets=first_offsets,
        )

    async def take(self, count):
        """Read exactly so many records, and leave them not done."""
        records = []
        while len(records) < count:
            records += await self.source.read(count - len(records))
        return records

    async def work(self):
        while True:
            records = await self.source.read(500)
            self.records += records
            self.source.done(records)


class Lab:
    def __init__(self, settings, **overrides):
        self.settings = changed(changed(settings, partitions={"default": 1, MAIN: PARTITIONS}), **overrides)
        self.topic = settings.kafka.topic_prefix + MAIN
        self.members, self.sent = [], set()
        self._brokers, self._tasks = [], []
        self.broker = self.connect()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(broker.close() for broker in self._brokers))

    def connect(self, **overrides):
        self._brokers.append(KafkaBroker(changed(self.settings, **overrides)))
        return self._brokers[-1]

    def spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    def join(self, lane=MAIN, *, working=True, first_offsets=None, **overrides):
        member = Member(self.connect(**overrides), lane, first_offsets)
        self.members.append(member)
        if working:
            self.spawn(member.work())
        return member

    async def send(self, count, lane=MAIN, size=10):
        keys = [b"%d" % number for number in range(len(self.sent), len(self.sent) + count)]
        self.sent.update(keys)
        positions = await self.broker.send([Outgoing(lane, key, b"x" * size) for key in keys])
        assert all(isinstance(position, Position) for position in positions), positions[:3]
        return positions

    def seen(self):
        return {record.key for member in self.members for record in member.records}

    async def drained(self, lane=MAIN):
        async def no_lag():
            return not any((await self.broker.unread(lane)).values())

        await wait_for_async(no_lag)

    async def settled(self, members, partitions=PARTITIONS):
        def shared_evenly():
            shares = [member.source.partitions for member in members]
            sizes = [len(share) for share in shares]
            whole = sorted(index for share in shares for index in share) == list(range(partitions))
            return whole and max(sizes) - min(sizes) <= 1 and all(member.source.joined for member in members)

        await wait_for_async(shared_evenly)
