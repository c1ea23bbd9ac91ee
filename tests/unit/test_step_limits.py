"""Limits on steps, on the kit's worker and clock."""

import asyncio
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

import pytest

import headrace
from headrace import BadInput, ConfigError, Limit, Refused, Retry, RetryAfter, RunFailed
from headrace.fleet.runs.limits.queues import Queues
from headrace.model.features import FEATURES, Feature
from headrace.store.schema import DIVISIONS, STEP_TICKETS, WORKERS
from headrace.testing import Kit


class Start(NamedTuple):
    at: float
    workspace: str
    value: object
    attempt: int
    beside: int


class Gateway:
    """An app with one limited step, and a record of its starts."""

    def __init__(self, seconds=0.0, step=None, **limit):
        self.app = app = headrace.App()
        self.starts, self.busy, self.errors = [], 0, {}

        @app.step(limit=Limit("gateway", **limit), **(step or {}))
        async def call(value):
            info, self.busy = headrace.current_step(), self.busy + 1
            self.starts.append(Start(asyncio.get_running_loop().time(), info.workspace, value, info.attempt, self.busy))
            try:
                await asyncio.sleep(seconds)
            finally:
                self.busy -= 1
            if value in self.errors:
                raise self.errors.pop(value)
            return value

        @app.workflow
        async def once(ctx, value):
            return await ctx.step(call, value)

        @app.workflow
        async def in_a_row(ctx, count: int):
            return [await ctx.step(call, number) for number in range(count)]

        @app.workflow
        async def at_once(ctx, count: int):
            return await ctx.map(call, range(count), concurrency=count)

        @app.workflow
        async def impatient(ctx, seconds: float):
            await ctx.race(ctx.step(call, "late"), ctx.sleep(seconds))
            await ctx.sleep(3600)

        @app.workflow
        async def free(ctx):
            return await ctx.step(str, 1)

    def most_within(self, seconds, starts=None):
        times = sorted(each.at for each in starts or self.starts)
        return max(bisect_left(times, at + seconds) - index for index, at in enumerate(times))

    @property
    def span(self):
        return self.starts[-1].at - self.starts[0].at


def results(runs):
    return [run.result(None) for run in runs]


def stored(kit, collection):
    return kit._world.server.find(collection, {})


@pytest.mark.parametrize(
    ("rate", "count", "period"), [("10/s", 10, 1), ("3/min", 3, 60), ("1/s", 1, 1), ("5/d", 5, 86400)]
)
def test_no_window_holds_more_than_the_rate_and_the_rate_is_used(rate, count, period):
    gateway = Gateway(rate=rate)
    with Kit(gateway.app) as kit:
        kit.client.start("once", 0).result(None)
        kit.skip(0.9 * period)
        assert results(kit.client.start_many("once", range(1, 5 * count))) == list(range(1, 5 * count))
        assert gateway.most_within(period) == count
        assert gateway.span < 5.2 * period
        assert [each.value for each in sorted(gateway.starts)] == list(range(5 * count))
        kit.skip(period + 30)
        assert not stored(kit, STEP_TICKETS) and not stored(kit, DIVISIONS)


@pytest.mark.parametrize("seconds", [0.05, 30])
def test_concurrency_is_filled_and_never_passed(seconds):
    gateway = Gateway(seconds, concurrency=3)
    with Kit(gateway.app) as kit:
        results([*kit.client.start_many("once", range(15)), kit.client.start("at_once", 15)])
    assert max(each.beside for each in gateway.starts) == 3
    assert gateway.span < 9 * (seconds + 0.1)


def test_a_step_that_waits_long_is_let_go_says_why_and_spends_no_attempt_or_timeout():
    gateway = Gateway(rate="1/h", step={"timeout": 1, "retry": Retry(max_attempts=1)})
    with Kit(gateway.app, max_in_flight=5) as kit:
        runs = kit.client.start_many("once", range(30))
        kit.skip(10)
        assert not kit._world._worker.executor.runs.active
        described = runs[-1].describe()
        assert (described.status, described.waiting_for) == ("WAITING", "its turn in the limit gateway, for step call")
        assert kit._world.call(kit._connection.counts.waiting())["step-limit"] == 29
        assert kit.client.start("free").result(1) == "1"
        assert runs[3].result(None) == 3
    assert {each.attempt for each in gateway.starts} == {1}


def test_every_attempt_counts():
    gateway = Gateway(rate="1/min", step={"retry": Retry(delay=0)})
    gateway.errors[1] = ValueError()
    with Kit(gateway.app) as kit:
        kit.client.start("once", 1).result(None)
    assert [each.attempt for each in gateway.starts] == [1, 2] and gateway.span >= 60


@pytest.mark.parametrize(("limit", "seconds"), [({"rate": "1/min"}, 0), ({"concurrency": 1}, 60)])
def test_workspaces_are_served_in_turn(limit, seconds):
    gateway = Gateway(seconds, **limit)
    with Kit(gateway.app) as kit:
        runs = kit.client.start_many("once", range(12), workspace="loud")
        kit.skip(150)
        runs += [kit.client.start("once", 0, workspace="quiet"), kit.client.start("in_a_row", 4, workspace="steady")]
        runs += kit.client.start_many("once", range(4), workspace="other")
        results(runs)
    order = [each.workspace for each in gateway.starts[3:]]
    assert order[0] == "quiet"
    assert Counter(order[1:10]) == {"loud": 3, "steady": 3, "other": 3} or Counter(order[3:12]) == dict.fromkeys(
        ("loud", "steady", "other"), 3
    )


def test_workspaces_and_keys_divide_a_limit():
    gateway = Gateway(rate="2/min", per="workspace", key=lambda value: value % 2)
    with Kit(gateway.app) as kit:
        runs = [kit.client.start("at_once", 8, workspace=name) for name in "ab"]
        kit.skip(5)
        shown = kit.client.step_limits.show("gateway")
        assert (shown.started, shown.waiting) == (8, 8)
        assert sorted((each.workspace, each.waiting) for each in shown.divisions) == [(name, 2) for name in "aabb"]
        results(runs)
    assert gateway.most_within(60) == 8
    assert gateway.most_within(60, [e for e in gateway.starts if e.workspace == "a" and e.value % 2]) == 2


@pytest.mark.parametrize(("asked", "paused"), [(20, 20), (9999, 45)])
def test_retry_after_pauses_its_own_division_for_a_capped_time(asked, paused):
    gateway = Gateway(rate="100/s", per="workspace", max_pause=45)
    gateway.errors["refused"] = RetryAfter(asked)
    with Kit(gateway.app) as kit:
        kit.client.start("once", "refused", workspace="a")
        kit.skip(1)
        assert kit.client.step_limits.show("gateway").paused == 1
        results([kit.client.start("once", name, workspace=name) for name in "ab"])
    after = {each.value: round(each.at - gateway.starts[0].at, 3) for each in gateway.starts}
    assert after["b"] < 2 and paused <= after["a"] < paused + 1


@pytest.mark.parametrize("key", [lambda value: 1 // value, lambda value: value or None])
def test_a_key_function_that_fails_costs_only_its_step(key):
    with Kit(Gateway(rate="5/s", key=key).app) as kit:
        bad, good = kit.client.start_many("once", [0, 1])
        assert good.result() == 1
        with pytest.raises(RunFailed, match="key function of the limit gateway") as failed:
            bad.result()
        assert failed.value.code == "KEY_FAILED"


def test_waiting_is_capped_per_workspace():
    with Kit(Gateway(rate="1/h").app, max_waiting_steps=3) as kit:
        runs = kit.client.start_many("once", range(6), workspace="loud")
        quiet = kit.client.start("once", 0, workspace="quiet")
        kit.skip(5)
        assert Counter(run.describe().status for run in runs) == {"COMPLETED": 1, "WAITING": 3, "FAILED": 2}
        with pytest.raises(RunFailed, match="max_waiting_steps"):
            runs[-1].result()
        assert quiet.result(None) == 0


def test_steps_that_are_no_longer_wanted_leave_the_queue():
    gateway = Gateway(rate="1/h")
    with Kit(gateway.app) as kit:
        runs = kit.client.start_many("once", range(4))
        kit.client.start("impatient", 20)
        kit.skip(5)
        assert len(stored(kit, STEP_TICKETS)) == 4
        runs[1].cancel()
        runs[2].cancel(force=True)
        kit.skip(30)
        assert len(stored(kit, STEP_TICKETS)) == 1
        runs[3].result(None)
    assert gateway.span < 3601


def test_a_run_that_does_not_come_holds_up_nobody_and_keeps_its_turn(monkeypatch):
    gateway, wake = Gateway(rate="1/min"), Queues._wake
    monkeypatch.setattr(Queues, "_wake", lambda self, tickets: wake(self, [e for e in tickets if e.run != "default/1"]))
    with Kit(gateway.app) as kit:
        runs = kit.client.start_many("once", range(5), run_ids="01234")
        runs[2].result(65)
        monkeypatch.undo()
        runs[1].signal("anything")
        results(runs)
    assert [each.value for each in gateway.starts] == [0, 2, 1, 3, 4]


def test_an_operator_changes_a_limit_while_steps_wait():
    gateway = Gateway(rate="1/d")
    with Kit(gateway.app) as kit:
        limits, runs = kit.client.step_limits, kit.client.start_many("once", range(10))
        kit.skip(5)
        changed = limits.set("gateway", rate="4 / Day", concurrency=2)
        assert (changed.rate, changed.concurrency, changed.declared_rate, changed.custom) == ("4/d", 2, "1/d", True)
        kit.skip(3)
        assert len(gateway.starts) == 4
        kit.deploy(gateway.app)
        assert [(each.name, each.steps, each.rate, each.waiting) for each in limits.list()] == [
            ("gateway", ["call"], "4/d", 6)
        ]
        limits.set("gateway", rate="unlimited")
        assert [run.result(3) for run in runs] == list(range(10))
        assert (limits.reset("gateway").rate, limits.show("gateway").custom) == ("1/d", False)
        for wrong in ({}, {"rate": "10"}, {"concurrency": 0}, {"concurrency": True}, {"concurrency": "many"}):
            with pytest.raises(BadInput):
                limits.set("gateway", **wrong)
        with pytest.raises(Refused, match="there are: gateway"):
            limits.set("Gateway", rate="1/s")


def test_erasing_a_workspace_takes_its_tickets_and_divisions():
    with Kit(Gateway(rate="1/h", per="workspace").app) as kit:
        for name in ("gone", "kept"):
            kit.client.start("at_once", 3, workspace=name)
        kit.skip(5)
        kit.client.workspaces.erase("gone")
        assert [each["workspace"] for each in stored(kit, STEP_TICKETS) + stored(kit, DIVISIONS)] == ["kept"] * 3


def test_limited_steps_wait_for_an_older_worker_to_go():
    gateway = Gateway(rate="5/s")
    with Kit(gateway.app) as kit:
        features = sorted(FEATURES - {Feature.STEP_LIMITS})
        kit._world.server.insert(WORKERS, [{"_id": "old.1", "expires": 2**60, "features": features}])
        kit.deploy(gateway.app)
        run = kit.client.start("once", 1)
        kit.skip(15)
        assert "`step-limits`" in run.describe().waiting_for and not stored(kit, DIVISIONS)
        kit._world.server.delete(WORKERS, [{"_id": "old.1"}])
        kit.deploy(gateway.app)
        assert run.result(15) == 1


def test_a_limit_that_is_far_from_full_is_seldom_written(monkeypatch):
    with Kit(Gateway(rate="100000/s", concurrency=1000).app) as kit:
        queues = kit._world._worker.executor.limiter._queues
        writes, replace = [], queues.replace
        monkeypatch.setattr(queues, "replace", lambda change: writes.append(change) or replace(change))
        kit.client.start("in_a_row", 300).result()
    assert len(writes) < 30


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "give it a rate"),
        ({"rate": 10}, "not a rate"),
        ({"rate": "0/s"}, "not a rate"),
        ({"concurrency": 0}, "whole number"),
        ({"concurrency": 1, "per": "tenant"}, "per must be"),
        ({"concurrency": 1, "key": "id"}, "plain function"),
        ({"concurrency": 1, "max_pause": "1m"}, "not a duration"),
        ({"concurrency": 1, "key": lambda: 1}, r"must take \(value\)"),
    ],
)
def test_mistakes_are_refused_at_import(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Gateway(**options)


def test_limits_of_one_name_must_agree():
    app = Gateway(rate="10/s").app
    app.step(limit=Limit("gateway", rate="10/second"))(lambda: 1)
    with pytest.raises(ConfigError, match="rate is 10/s for the step call and 11/s"):
        app.step(limit=Limit("gateway", rate="11/s"))(lambda: 1)
    other = headrace.App()
    other.step(limit=Limit("gateway", rate="10/s", per="workspace"))(lambda: 1)
    with pytest.raises(ConfigError, match="per is fleet"):
        app.include(other)
    with pytest.raises(ConfigError, match="takes a headrace"):
        app.step(limit="10/s")(lambda: 1)
