"""Order, bounds and commits of the lanes that use the sandbox, with one that answers when the test says so."""

import asyncio
import json

import pytest

import headrace
from headrace import Lock, OnRow, OnTopic
from headrace.fleet.intake import queries
from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.fleet.process.worker import Worker
from headrace.fleet.triggers import trigger_queue
from headrace.model.records import Outgoing
from headrace.model.settings import Settings
from headrace.model.topics import BATCH, CONTROL, MAIN, ROWS, ROWS_BATCH, ROWS_ROUTER, user_lane
from headrace.sdk.catalog import Catalog
from headrace.store.store import Store
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.virtual_loop import START_MS, run
from tests.support import wait_for_async
from tests.support.executors import executor_on

EVENTS = user_lane("events")
app = headrace.App()
done = []


@app.step
async def note(name):
    done.append(name)


def listener(name, trigger, lock=None):
    async def workflow(ctx, given: dict):
        await ctx.sleep(1)
        await ctx.step(note, (given.get("row") or given)["n"])

    app.workflow(name=name, trigger=trigger, lock=lock)(workflow)


listener("by_row", OnRow("drafts"), Lock(lambda change: change["row_id"], on_conflict="replace"))
listener("by_sheet", OnRow("ledger", when=lambda change: True), Lock(on_conflict="queue"))
listener("free", OnRow("rows", when=lambda change: True))
listener(
    "heard",
    OnTopic("events", workspace=lambda r: r.value["tenant"], run_id=lambda r: r.value["n"], start="earliest"),
    Lock(on_conflict="queue"),
)


@app.entity
class Oracle(headrace.Entity):
    @headrace.query
    def ask(self, text: str = "") -> int:
        return len(text)


class StallingSandbox(LocalSandbox):
    def __init__(self, catalog):
        super().__init__(catalog)
        self.stalled, self.held = set(), []

    def submit(self, kind, request):
        if request.owner in self.stalled:
            self.held.append(request)
        else:
            super().submit(kind, request)

    def tier_of(self, kind, owner):
        return 2 * (owner in self.stalled)

    @property
    def held_bytes(self):
        return sum(request.size_bytes for request in self.held if request.call is not None)

    def go_on(self):
        self.stalled.clear()
        while self.held:
            self.submit("triggers", self.held.pop())


class Broker(MemoryBroker):
    largest_send = 0
    fail_once = False

    async def send(self, records, **options):
        if self.fail_once and records and records[0].lane == BATCH:
            self.fail_once = False
            raise RuntimeError
        self.largest_send = max(self.largest_send, sum(len(each.value) for each in records))
        return await super().send(records, **options)


class Rig:
    def __init__(self):
        loop = asyncio.get_running_loop()
        self.server, self.cluster = MemoryServer(loop), MemoryCluster(4, loop)
        self.cluster.create_topic(EVENTS)
        self.broker, catalog = Broker(self.cluster), Catalog(app)
        settings = Settings(worksheets={"flood": "1000000/s"}, throttle={"soft": "1000000/s", "hard": "1000000/s"})
        self.executor = executor_on(Store(MemoryDatabase(self.server)), self.broker, app=app, settings=settings)
        self.sandbox = StallingSandbox(catalog)
        self.worker = Worker(self.executor, "all", None, self.sandbox)

    def send(self, lane, value, at=None):
        """Everything goes to one partition."""
        self.cluster.append(Outgoing(lane, b"key", json.dumps(value).encode(), None, at))

    def change(self, worksheet, workspace, numbers, row_id=None, at=None, **more):
        rows = [{"row_id": row_id or str(n), "event": "created", "row": {"n": n, **more}} for n in numbers]
        self.send(ROWS_BATCH, {"workspace": workspace, "worksheet": worksheet, "rows": rows}, at)

    def starts(self, lane):
        return [each for each in self.cluster.records(lane) if b"workflow" in each.value]

    def lag(self, lane):
        return sum(map(len, self.cluster.unread(lane).values()))

    def answers(self, workspace):
        mail = self.server.find("mail", {})
        return [each["answer"] for each in mail if each["_id"].startswith(f"{workspace}/")]


@pytest.fixture
def simulate():
    async def live(scenario):
        rig = Rig()
        rig.executor.tasks.spawn(rig.executor.lease.keep(rig.executor.store, dict))
        await rig.worker.start(None)
        await scenario(rig)
        assert not rig.executor.tasks.failure.done()
        rig.executor.tasks.close()

    done.clear()
    return lambda scenario: run(live(scenario))


def until(condition):
    return wait_for_async(condition, 120, interval=0.5)


def test_the_last_edit_of_a_row_in_a_message_replaces_the_others(simulate):
    async def scenario(rig):
        for row in range(5):
            rig.change("drafts", "acme", range(1, 11), row_id=f"row-{row}")
        await until(lambda: len(done) == 5)

    simulate(scenario)
    assert done == [10] * 5


def test_the_starts_of_one_row_share_a_partition_and_other_rows_spread(simulate):
    async def scenario(rig):
        rig.change("rows", "acme", range(10), row_id="same")
        await until(lambda: len(done) == 10)
        assert len({each.partition for each in rig.starts(BATCH)}) == 1
        rig.change("rows", "acme", range(10, 50))
        await until(lambda: len(done) == 50)
        assert len({each.partition for each in rig.starts(BATCH)}) == 4

    simulate(scenario)


@pytest.mark.parametrize("source", ["rows", "topic"])
def test_runs_queue_for_a_lock_in_their_partitions_order_whatever_their_timestamps(simulate, source):
    async def scenario(rig):
        times = [START_MS - 1000 * (n % 3 + 1) for n in range(12)]
        for n, at in enumerate(times):
            if source == "rows":
                rig.change("ledger", "acme", [n], at=at)
            else:
                rig.send(EVENTS, {"tenant": "acme", "n": n}, at)
        await until(lambda: len(done) == 12)
        assert sorted(head["created"] for head in rig.server.find("runs", {})) == sorted(times)

    simulate(scenario)
    assert done == list(range(12))


@pytest.mark.parametrize("lane", [ROWS_BATCH, EVENTS])
def test_a_tenant_that_waits_is_overtaken_keeps_its_order_and_holds_the_commit(simulate, lane):
    async def scenario(rig):
        rig.sandbox.stalled.add("slow")
        for n, tenant in enumerate(["quiet", "slow", "slow", "quiet", "slow"]):
            if lane == EVENTS:
                rig.send(EVENTS, {"tenant": tenant, "n": n})
            else:
                rig.change("ledger", tenant, [n])
        await until(lambda: len(done) == 2)
        assert (done, rig.lag(lane)) == ([0, 3], 4)
        rig.sandbox.go_on()
        await until(lambda: len(done) == 5 and not rig.lag(lane))

    simulate(scenario)
    assert done == [0, 3, 1, 2, 4]


def test_matches_that_wait_too_long_move_to_the_router_in_order(simulate):
    async def scenario(rig):
        rig.sandbox.stalled.add("slow")
        rig.change("ledger", "slow", range(5))
        await until(lambda: rig.lag(ROWS_ROUTER) == 5 and not rig.lag(ROWS_BATCH))
        assert {each.headers["x-redirect-reason"] for each in rig.cluster.records(ROWS_ROUTER)} == {b"slow_trigger"}
        rig.sandbox.go_on()
        await until(lambda: len(done) == 5 and not rig.lag(ROWS_ROUTER))
        rig.change("ledger", "slow", [5])
        await until(lambda: len(done) == 6)
        assert not rig.starts(MAIN)

    simulate(scenario)
    assert done == list(range(6))


def test_what_waits_is_bounded_in_bytes_and_a_full_row_lane_still_serves_others(simulate):
    async def scenario(rig):
        rig.sandbox.stalled.add("slow")
        for n in range(80):
            row = {"row_id": str(n), "event": "created", "row": {"n": n, "text": "x" * 500_000}}
            rig.send(ROWS, {"workspace": "slow", "worksheet": "rows", **row})
        rig.send(ROWS, {"worksheet": "rows", "row_id": "q", "event": "created", "row": {"n": "quiet"}})
        peaks = []
        await until(lambda: peaks.append(rig.sandbox.held_bytes) or done)
        # The lane and the Router's each have a backlog.
        assert trigger_queue.MAX_BYTES < max(peaks) < 2.2 * trigger_queue.MAX_BYTES
        assert rig.broker.largest_send < 5_000_000

    simulate(scenario)
    assert done == ["quiet"]


def test_a_topic_is_read_no_further_than_its_backlog_may_hold(simulate, monkeypatch):
    monkeypatch.setattr(trigger_queue, "MAX_BYTES", 100_000)

    async def scenario(rig):
        rig.sandbox.stalled.add("slow")
        for n in range(1000):
            rig.send(EVENTS, {"tenant": "slow", "n": n, "text": "x" * 1000})
        await until(lambda: rig.sandbox.held)
        await asyncio.sleep(10)
        assert len(rig.sandbox.held) <= 250
        assert rig.lag(EVENTS) == 1000

    simulate(scenario)


def test_what_waits_is_dropped_with_its_partition_and_read_again(simulate):
    async def scenario(rig):
        rig.sandbox.stalled.add("slow")
        rig.change("rows", "slow", [1])
        rig.send(EVENTS, {"tenant": "slow", "n": 2})
        await until(lambda: len(rig.sandbox.held) == 2)
        rig.broker.evict()
        await until(lambda: not rig.sandbox.held_bytes)
        rig.sandbox.go_on()
        for source in rig.broker.sources:
            source.join()
        await until(lambda: len(done) == 2 and not rig.lag(ROWS_BATCH) + rig.lag(EVENTS))

    simulate(scenario)
    assert sorted(done) == [1, 2]


def test_a_row_lane_that_fails_loses_no_match(simulate):
    async def scenario(rig):
        rig.broker.fail_once = True
        rig.change("ledger", "acme", range(3))
        await until(lambda: len(done) == 3 and not rig.lag(ROWS_BATCH))
        assert not rig.broker.fail_once

    simulate(scenario)
    assert done == [0, 1, 2]


@pytest.mark.parametrize(("count", "size"), [(queries.MAX_WAITING + 100, 0), (40, 800_000)])
def test_queries_past_the_bound_are_refused_to_the_tenant_that_has_most(simulate, count, size):
    async def scenario(rig):
        for tenant in ("slow", "quiet"):
            rig.send(MAIN, {"workflow": "Oracle", "run_id": "o", "workspace": tenant})
        await until(lambda: rig.server.count("runs", {}) == 2)
        rig.sandbox.stalled.add("slow")
        query = {"type": "query", "run_id": "o", "name": "ask"}
        for _ in range(count):
            rig.send(CONTROL, query | {"workspace": "slow", "payload": "x" * size})
        rig.send(CONTROL, query | {"workspace": "quiet", "payload": "abc"})
        await until(lambda: rig.answers("quiet"))
        assert b"QUERY_FAILED" not in rig.answers("quiet")[0]
        refused = rig.answers("slow")
        assert 10 < len(refused) < count / 2 and all(b"Too many" in each for each in refused)
        assert rig.lag(CONTROL) == count + 1
        await until(lambda: not rig.lag(CONTROL))
        assert sum(b"got no turn" in each for each in rig.answers("slow")) == count - len(refused)

    simulate(scenario)
