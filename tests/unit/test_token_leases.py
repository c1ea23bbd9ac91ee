"""Large limits are drawn on in blocks: never overspent, and a hard one is never refused while tokens lie unused."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.model.durations import Rate
from headrace.model.meters import LEASE_MS, hard_meter, soft_meter
from headrace.model.runs import Stamps
from headrace.store.meters import Meters
from headrace.store.schema import INDEXES
from headrace.testing import virtual_loop
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from tests.unit.test_admission import Repeating

LIMIT, BLOCK = 10_000, 100
HARD = hard_meter("w", Rate(LIMIT, 86_400), 0)
SOFT = soft_meter("w", Rate(LIMIT, 86_400))


class Replica:
    def __init__(self, server, name, database=MemoryDatabase):
        self.meters, self.stamps = Meters(database(server)), Stamps(str(name))
        self.returning = asyncio.create_task(self._return_leases())

    async def _return_leases(self):
        while True:
            await asyncio.sleep(0.5)
            await self.meters.return_leases(self.stamps)

    async def take(self, meter, count):
        seen = await self.meters.look([meter], {meter: count})
        wanted = {meter: min(count, seen.left[meter])}
        return (await self.meters.take(wanted, seen, self.stamps, may_lease=True))[meter]

    async def take_a_lease(self, meter):
        """A meter's first draw takes none."""
        return await self.take(meter, 1) + await self.take(meter, 1)


def stored(server):
    (document,) = server.find("meters", {})
    return document


def in_virtual_time(test):
    async def prepared():
        server = MemoryServer()
        await MemoryDatabase(server).prepare(INDEXES)
        return await test(server)

    return lambda: virtual_loop.run(prepared())


@pytest.mark.parametrize("database", [MemoryDatabase, Repeating])
@given(st.lists(st.lists(st.sampled_from([1, 1, 7, 99, 101, 2500, 6000]), max_size=12), min_size=1, max_size=4))
def test_replicas_get_all_of_a_hard_limit_and_no_more(database, wishes):
    async def draw(replica, counts):
        return sum([await replica.take(HARD, count) for count in counts])

    @in_virtual_time
    async def race(server):
        replicas = [Replica(server, number, database) for number in range(len(wishes))]
        granted = sum(await asyncio.gather(*map(draw, replicas, wishes)))
        return granted, await Replica(server, "last").take(HARD, LIMIT)

    granted, rest = race()
    assert granted == min(LIMIT, sum(map(sum, wishes))) == LIMIT - rest


@in_virtual_time
async def test_a_lease_is_spent_with_no_write_and_only_what_was_spent_counts(server):
    replica = Replica(server, "a")
    await replica.take_a_lease(HARD)
    before = stored(server)
    assert [await replica.take(HARD, 1) for _ in range(40)] == [1] * 40
    assert stored(server) == before
    await asyncio.sleep(LEASE_MS / 1000)
    assert stored(server)["used"] == 42 and "leases" not in stored(server)


@in_virtual_time
async def test_a_dead_replica_wastes_one_block_and_holds_nobody_up_for_long(server):
    dead = Replica(server, "dead")
    await dead.take_a_lease(HARD)
    dead.returning.cancel()
    async with asyncio.timeout(5):
        assert await Replica(server, "b").take(HARD, LIMIT) == LIMIT - 2 - BLOCK


@in_virtual_time
async def test_a_replica_that_was_frozen_spends_no_lease_that_has_lapsed(server):
    frozen = Replica(server, "frozen")
    await frozen.take_a_lease(HARD)
    frozen.returning.cancel()
    await asyncio.sleep(LEASE_MS / 1000)
    assert await Replica(server, "b").take(HARD, LIMIT) == LIMIT - 2 - BLOCK
    assert await frozen.take(HARD, 1) == 0


@in_virtual_time
async def test_leases_of_a_bucket_come_back_once_it_is_half_empty(server):
    first, second = Replica(server, "a"), Replica(server, "b")
    await first.take_a_lease(SOFT)
    assert await second.take(SOFT, LIMIT) == LIMIT - 2 - BLOCK
    await asyncio.sleep(0.6)
    assert await second.take(SOFT, LIMIT) == BLOCK


@in_virtual_time
async def test_a_lowered_limit_applies_at_once(server):
    replica = Replica(server, "a")
    await replica.take_a_lease(SOFT)
    assert await replica.take(soft_meter("w", Rate(5, 86_400)), 50) == 3


@pytest.mark.parametrize("meter", [soft_meter("w", Rate(999, 60)), hard_meter("w", Rate(9999, 3600), 0)])
def test_a_small_limit_is_never_leased(meter):
    @in_virtual_time
    async def draw(server):
        await Replica(server, "a").take_a_lease(meter)
        return stored(server)

    assert "leases" not in draw()
