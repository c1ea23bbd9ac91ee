"""With more names than fit a page, every answer is bounded and nothing is left out."""

import random
from collections import Counter
from functools import partial

import pytest
from msgspec import Raw

from headrace import Status
from headrace.client.connection import Connection
from headrace.client.runs import RunFilter, walk
from headrace.doctor.stored import read_stored
from headrace.fleet.chores.throttle import ThrottleReleaser
from headrace.model.controls import FOREVER, limits_id, workflow_id
from headrace.model.letters import Delivery, Letter
from headrace.model.runs import Parked, scoped
from headrace.model.settings import Settings
from headrace.model.topics import PROCESS
from headrace.operations import Operations
from headrace.store import merging
from headrace.store.schema import ANY_NAME, RUNS
from headrace.testing import virtual_loop
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster
from headrace.testing.memory_database import MemoryDatabase
from tests.integration.operations.test_without_workers import head
from tests.support.executors import executor_on

MANY = 2300
# Escaping a slash or a percent sign changes where a name sorts.
NAMES = sorted(f"n{'/-%a'[number % 4]}{number}" for number in range(MANY))


class Watched(MemoryDatabase):
    largest_bytes = 0

    async def around(self, operation):
        answer = await super().around(operation)
        if isinstance(answer, list):
            assert len(answer) <= 1000, f"{operation.name} of {operation.target} gave {len(answer)}"
            self.largest_bytes = max(self.largest_bytes, len(repr(answer)))
        return answer


def operating(test):
    async def run():
        cluster = MemoryCluster(1)
        cluster.create_topic(PROCESS)
        on = Operations(Connection(Settings(), Watched(), MemoryBroker(cluster)))
        await on.connection.store.prepare()
        await test(on, on.connection.store)

    virtual_loop.run(run())


async def everything(read, limit):
    page = await read(limit=limit)
    items = page.items
    while page.cursor:
        page = await read(limit=limit, cursor=page.cursor)
        items += page.items
    return items


def held(index, now, workspace, workflow):
    queue = scoped(workspace, workflow)
    return head(index, now, workspace=workspace, workflow=workflow, status=Status.NOT_STARTED, hold=queue)


def chores(store):
    executor = executor_on(store)
    executor.share.includes = lambda name: True
    return executor, executor.resumes


@pytest.mark.parametrize("sorted_at_once", [10_000, 400])
def test_runs_of_many_workflows_are_listed_in_order_and_all_walked(monkeypatch, sorted_at_once):
    monkeypatch.setattr(merging, "_SORTED_AT_ONCE", sorted_at_once)

    @operating
    async def _(on, store):
        workflows = random.Random(1).sample(NAMES, MANY)
        await store.heads.insert([head(index, store.now(), workflow=name) for index, name in enumerate(workflows)])
        first = await on.runs.list(limit=30)
        second = await on.runs.list(RunFilter("w"), limit=30, cursor=first.cursor)
        assert [run.workflow for run in first.items + second.items] == workflows[:60]
        assert await on.runs.count(RunFilter()) == MANY
        walked = [each.workflow async for heads in walk(on.connection, RunFilter().selection()) for each in heads]
        assert sorted(walked) == NAMES


def test_pages_of_workspaces_and_workflows_join_runs_and_controls_by_name():
    @operating
    async def _(on, store):
        await store.heads.insert([head(0, store.now(), workspace=name, workflow=name) for name in NAMES[:60:3]])
        await store.controls.set({limits_id(name): {"soft": "1/s"} for name in NAMES[1:]})
        assert [each.workspace for each in await everything(on.limits.list, 700)] == NAMES
        assert len(await store.controls.changed_since(0)) == len(await store.controls.changed_since(1)) == MANY - 1

        switched = [*NAMES[1:60:3], *NAMES[-20:]]
        await store.controls.set({workflow_id(name, "w"): {"disabled": True} for name in switched})
        listed = [each.workflow for each in await everything(on.workflows.list, 7)]
        assert listed == sorted({*NAMES[:60:3], *switched})
        elsewhere = await everything(partial(on.workflows.list, workspace=NAMES[0]), 7)
        assert [each.workflow for each in elsewhere] == NAMES[:1]


def test_a_resume_everywhere_ends_more_pauses_than_are_named():
    @operating
    async def _(on, store):
        await store.controls.set({workflow_id("flow", name): {"paused_until": FOREVER} for name in NAMES})
        await on.workflows.pause("flow2", workspace="w")
        switches = await on.workflows.switches("flow")
        assert (len(switches.paused_in), switches.workspaces_partial) == (100, True)
        switches = await on.workflows.resume("flow")
        assert (switches.paused_in, switches.workspaces_partial) == ([], False)
        assert (await on.workflows.switches("flow2")).paused_in == ["w"]


def test_the_backlog_adds_up_over_many_queues_and_parked_workflows():
    @operating
    async def _(on, store):
        now, parked = store.now(), {"status": Status.WAITING, "parked": Parked(1, ())}
        await store.heads.insert([held(index, now, name, "ab"[index % 2]) for index, name in enumerate(NAMES)])
        await store.heads.insert([head(index, now, workflow=name, **parked) for index, name in enumerate(NAMES[:90])])
        await on.workflows.pause("a")
        backlog, reading = await on.backlog.stored(), await read_stored(on.connection)
        assert (backlog.held, backlog.oldest_held_seconds) == (MANY, (MANY - 1) / 1000)
        assert (reading.paused, reading.throttled) == (MANY // 2, MANY // 2)
        assert reading.oldest_held_seconds == {"paused": (MANY - 2) / 1000, "throttled": (MANY - 1) / 1000}
        assert reading.parked == dict.fromkeys(NAMES[:20], 1) | {"other workflows": 70}
        assert (await on.limits.show(NAMES[-1])).held == 1


def test_a_workspace_with_very_many_queues_holds_up_neither_its_neighbours_nor_its_own_last_queue():
    @operating
    async def _(on, store):
        queues = [("a", "flow"), *(("crowd", name) for name in NAMES), ("crowd", "z"), ("crowd0", "flow")]
        await store.heads.insert([held(index, store.now(), *queue) for index, queue in enumerate(queues)])
        await store.controls.set({workflow_id(name): {"paused_until": FOREVER} for name in NAMES})
        parts, resumes = chores(store)
        resumes.nudge = lambda *_: None
        releaser = ThrottleReleaser(store, parts.policy, parts.stamps, parts.metrics, parts.share, resumes)

        async def released():
            await releaser.release()
            return Counter(each["workspace"] for each in store.database.server.find(RUNS, {"status": "ENQUEUED"}))

        assert await released() == {"a": 1, "crowd0": 1}
        await released()
        assert await released() == {"a": 1, "crowd": 1, "crowd0": 1}


def test_the_poll_finds_every_due_workspace():
    @operating
    async def _(on, store):
        now, nudged = store.now(), []
        await store.heads.insert([head(0, now, workspace=name, status=Status.ENQUEUED, due=now) for name in NAMES])
        _, resumes = chores(store)
        resumes.nudge = lambda lane, workspace: nudged.append(workspace)
        await resumes.poll()
        assert nudged == NAMES


def test_a_runs_page_reads_large_unread_mail_one_letter_at_a_time():
    @operating
    async def _(on, store):
        payload = Raw(b'"%s"' % (b"a" * 800_000))
        letters = [Delivery("w/r", Letter("signal", str(number), f"s{number}", payload)) for number in range(25)]
        await store.inbox.insert(letters, on.connection.stamps)
        detail = await on.runs.show("r", workspace="w")
        assert ([each.name for each in detail.unread], detail.more_unread) == ([f"s{n}" for n in range(20)], True)
        assert store.database.largest_bytes < 1_000_000


def test_paging_through_locks_hides_nothing_from_later_reads():
    @operating
    async def _(on, store):
        for key in "abc":
            await on.locks.set(key, workspace="z")
        for _ in range(2):
            assert [lock.key for lock in await everything(on.locks.page, 1)] == ["a", "b", "c"]
        assert ANY_NAME == {"$gt": ""}
