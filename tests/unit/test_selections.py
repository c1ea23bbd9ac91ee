"""Searches and bounded changes, on stored heads and with no worker."""

import asyncio
from functools import partial

import pytest

from headrace import AsyncClient, BadInput, Refused, Status, Unavailable
from headrace.client.filters import RunFilter
from headrace.model.runs import Failure, scoped
from headrace.store.schema import WORKERS
from tests.integration.operations.test_without_workers import head
from tests.unit.test_many_names import MANY, NAMES, everything, operating

AMY = {"customer": "amy"}


def held(index, now, workspace="w"):
    return head(index, now, workspace=workspace, status=Status.NOT_STARTED, hold=scoped(workspace, "flow"))


def test_a_purge_keeps_to_what_was_counted():
    async def test(on, store):
        now = store.now()
        await store.heads.insert([held(index, now) for index in (100, 101)])
        counted = await on.workflows.count_held("flow")
        # They were sent before the count, and were still in Kafka.
        await store.heads.insert([held(index, now) for index in range(1, 41)])
        assert [(await on.workflows.purge("flow", bound=counted.bound)).done for _ in range(2)] == [2, 0]
        assert (await on.workflows.count_held("flow")).count == 40

        none = await on.workflows.count_held("flow", workspace="other")
        await store.heads.insert([held(1, now, "other")])
        assert (await on.workflows.purge("flow", workspace="other", bound=none.bound)).done == 0
        with pytest.raises(BadInput, match="`bound`"):
            await on.workflows.purge("flow", bound="")

    operating(test)


def test_a_bound_is_never_exceeded_and_leaves_out_runs_that_failed_later():
    async def test(on, store):
        now, where = store.now(), RunFilter(workflow="flow")
        failed = partial(head, now=now, status=Status.FAILED, error=Failure("STEP_FAILED", ""))
        await store.heads.insert([failed(1, ended=now), held(2, now)])
        to_retry, to_cancel = [await on.runs.count_to(change, where) for change in ("retry", "cancel")]
        await asyncio.sleep(1)
        await store.heads.insert([failed(3, ended=store.now()), held(4, now)])
        assert (await on.runs.cancel_all(where, bound=to_cancel.bound)).done == 1
        assert (await on.runs.retry_all(where, bound=to_retry.bound)).done == 1
        assert [each.run_id for each in (await on.runs.list(RunFilter(statuses=[Status.FAILED]))).items] == ["r3"]

    operating(test)


def test_a_page_is_read_by_its_rarest_filter():
    async def test(on, store):
        now, old = store.now(), 3000
        await store.heads.insert([head(index, now, tags=("all=1", "zed=1")) for index in range(old)])
        await store.heads.insert([head(old, now, tags=("all=1", "rare=1", "zed=1"), status=Status.WAITING)])
        for where in (
            RunFilter(tags={"all": "1", "rare": "1", "zed": "1"}),
            RunFilter("w", statuses=[Status.WAITING], tags={"all": "1"}),
            RunFilter(workflow="flow", tags={"rare": "1"}),
        ):
            page = await on.runs.list(where)
            assert ([each.run_id for each in page.items], page.cursor) == ([f"r{old}"], None)

    operating(test)


def test_a_match_behind_many_misses_is_reached():
    async def test(on, store):
        now, misses = store.now(), 4400
        await store.heads.insert([head(index, now, tags=(f"{'ab'[index % 2]}=1",)) for index in range(misses)])
        await store.heads.insert([head(misses, now, tags=("a=1", "b=1"))])
        runs, both = AsyncClient(on.connection).runs, {"a": "1", "b": "1"}
        assert not (await on.runs.list(RunFilter(tags=both))).items
        assert [each.run_id async for each in runs.list(tags=both)] == [f"r{misses}"]

    operating(test)


def test_ids_and_names_are_searched_in_every_workspace():
    async def test(on, store):
        now = store.now()
        await store.heads.insert([head(index, now, workspace=name, workflow=name) for index, name in enumerate(NAMES)])
        await store.heads.insert([head(MANY - 1, now + 1, workspace=NAMES[0], workflow=NAMES[0])])
        found = await everything(partial(on.runs.list, RunFilter(run_id=f"r{MANY - 1}")), 1)
        assert [each.workspace for each in found] == [NAMES[0], NAMES[-1]]
        expected = [name for name in NAMES if "a229" in name]
        assert [each.workspace for each in await everything(partial(on.limits.list, search="A229"), 2)] == expected
        assert [each.workflow for each in await everything(partial(on.workflows.list, search="A229"), 2)] == expected

    operating(test)


@pytest.mark.parametrize("limit", [1, 2, 3, 50])
def test_workspaces_are_ranked_by_their_held_runs(limit):
    async def test(on, store):
        now, holding = store.now(), {"z/z": 3, "b": 1, "m": 1}
        await store.heads.insert([held(index, now, name) for name, count in holding.items() for index in range(count)])
        await store.heads.insert([head(9, now, workspace=name) for name in "abcy"])
        ranked = await everything(partial(on.limits.list, sort="held"), limit)
        assert [(each.workspace, each.held) for each in ranked] == [*holding.items(), ("a", 0), ("c", 0), ("y", 0)]

    operating(test)


def in_an_outage(database):
    async def fail(operation):
        await asyncio.sleep(0.3)
        raise Unavailable("MongoDB is away")

    database.around = fail


def test_a_tagged_start_is_refused_while_an_older_worker_lives():
    async def test(on, store):
        client, sent = AsyncClient(on.connection), on.connection.broker.cluster.records
        await on.connection.broker.ensure_topics()
        await store.database.insert(WORKERS, [{"_id": "old.1", "expires": store.now() + 10_000}])
        for start in (client.start("flow", tags=AMY), client.start_many("flow", [1], tags=AMY)):
            with pytest.raises(Refused, match=r"earlier release is alive \(old\.1\).*`tags`"):
                await start
        await client.start("flow", tags={})
        assert len(sent("WorkFlow")) == 1
        # Nobody is left to delete its heartbeat.
        await asyncio.sleep(75)
        await client.start("flow", tags=AMY)
        assert len(sent("WorkFlow")) == 2

    operating(test)


def test_an_outage_stops_a_tagged_start_only_if_the_fleet_was_never_seen():
    async def test(on, store):
        client, clock = AsyncClient(on.connection), asyncio.get_running_loop().time
        await on.connection.broker.ensure_topics()
        in_an_outage(store.database)
        await client.start("flow")
        with pytest.raises(Unavailable, match="understands `tags`"):
            await client.start("flow", tags=AMY)
        del store.database.around
        await client.start("flow", tags=AMY)
        in_an_outage(store.database)
        await asyncio.sleep(60)
        began = clock()
        for _ in range(20):
            await client.start("flow", tags=AMY)
        assert clock() - began < 1
        assert len(on.connection.broker.cluster.records("WorkFlow")) == 22

    operating(test)
