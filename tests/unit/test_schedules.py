"""Tick times, and schedules on the real worker in skipped time."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import Cron, Every
from headrace.client.schedules import ScheduleOperations
from headrace.engine.rules.schedules import MAX_CATCH_UP, latest_ticks, next_tick, ticks_after
from headrace.fleet.chores.schedules import ScheduleTicker
from headrace.store.schedules import ScheduleStore
from headrace.store.store import Store
from headrace.testing import Kit, virtual_loop
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from tests.support.executors import executor_on

NEW_YORK = ZoneInfo("America/New_York")
SPRING, AUTUMN = datetime(2030, 3, 9, tzinfo=NEW_YORK), datetime(2030, 11, 2, tzinfo=NEW_YORK)


def ms(moment):
    return round(moment.timestamp() * 1000)


def ticks(schedule, start, days=3):
    end = ms(start + timedelta(days=days))
    return list(takewhile(lambda tick: tick < end, ticks_after(schedule.plan("w"), ms(start))))


@pytest.mark.parametrize(
    ("text", "start", "times"),
    [
        ("30 1 * * *", SPRING, ["09 01:30 EST", "10 01:30 EST", "11 01:30 EDT"]),
        ("30 2 * * *", SPRING, ["09 02:30 EST", "10 03:00 EDT", "11 02:30 EDT"]),
        ("30 1 * * *", AUTUMN, ["02 01:30 EDT", "03 01:30 EDT", "04 01:30 EST"]),
        ("30 2 * * *", AUTUMN, ["02 02:30 EDT", "03 02:30 EST", "04 02:30 EST"]),
    ],
)
def test_a_daily_job_fires_once_a_day_when_the_clocks_change(text, start, times):
    schedule = Cron(text, tz=NEW_YORK.key)
    all_ticks = ticks(schedule, start)
    assert [f"{datetime.fromtimestamp(tick / 1000, NEW_YORK):%d %H:%M %Z}" for tick in all_ticks] == times
    # A worker may ask at any moment, the repeated hour included.
    for now in range(ms(start), all_ticks[-1], 600_000):
        assert next_tick(schedule.plan("w"), now) == min(tick for tick in all_ticks if tick > now)


@pytest.mark.parametrize("start", [SPRING, AUTUMN])
@pytest.mark.parametrize("schedule", [Cron("*/15 * * * *", tz=NEW_YORK.key), Every(timedelta(minutes=15))])
def test_an_interval_has_no_silent_or_doubled_hour(schedule, start):
    assert {later - earlier for earlier, later in pairwise(ticks(schedule, start))} == {900_000}


@settings(max_examples=40)
@given(
    st.sampled_from(["30 1 * * *", "0,30 2 * * *", "0 * * * *", "@weekly"]),
    st.sampled_from([SPRING, AUTUMN]),
    st.integers(0, 3 * 86_400_000 - 3_600_001),
    st.integers(1, 5),
)
def test_looking_back_finds_the_same_ticks_as_going_forward(text, start, elapsed, most):
    schedule, now = Cron(text, tz=NEW_YORK.key), ms(start) + elapsed
    every = ticks(schedule, start)
    assert latest_ticks(schedule.plan("w"), every[0], now, most) == [tick for tick in every if tick <= now][-most:]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cron("61 * * * *"), "bad minute"),
        (lambda: Cron("* * *"), "wrong number of fields"),
        (lambda: Cron("0 0 31 2 *"), "bad day-of-month"),
        (lambda: Cron(""), "not a cron expression"),
        (lambda: Cron("* * * * *", tz="Mars/Olympus"), "not a time zone"),
        (lambda: Cron("* * * * *", tz="Europe"), "not a time zone"),
        (lambda: Cron("* * * * *", tz=""), "not a time zone"),
        (lambda: Every(0), "at least one"),
        (lambda: Every(1.5), "whole number"),
        (lambda: Every("5min"), "not a duration"),
        (lambda: Every(5, overlap="wait"), "skip, allow, queue, replace"),
        (lambda: Every(5, catch_up="all"), "needs overlap"),
        (lambda: Every(5, name="n" * 201), "200 bytes"),
        (lambda: Every(5, input=object()), "cannot be stored"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_made(make, cause):
    with pytest.raises(headrace.HeadraceError, match=cause):
        make()


def app_with(schedule, events=None):
    app = headrace.App()

    @app.step
    def note(event: str) -> None:
        events.append(f"{event} {headrace.current_step().run_id[-7:-3]}")

    @app.workflow(schedule=schedule)
    async def job(ctx, minutes=0):
        await ctx.step(note, "began")
        await ctx.sleep(60 * minutes)
        await ctx.step(note, "ended")

    return app


def kit_with(schedule, events):
    return Kit(app_with(schedule, events), start=datetime(2030, 1, 1, 0, 30, tzinfo=UTC))


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", ["began 0100", "ended 0100", "began 0300"]),
        ("allow", ["began 0100", "began 0200", "ended 0100", "began 0300"]),
        ("queue", ["began 0100", "ended 0100", "began 0200"]),
        ("replace", ["began 0100", "began 0200", "began 0300"]),
    ],
)
def test_overlap(overlap, expected):
    events = []
    with kit_with(Cron("@hourly", input=62, overlap=overlap), events) as kit:
        kit.skip(timedelta(hours=2, minutes=31))
    assert events == expected


def test_each_workspace_gets_its_run_named_after_the_tick():
    schedules = [Cron("0 2 * * *", tz="Europe/Berlin", workspace=workspace) for workspace in ("a", "b")]
    with kit_with([*schedules, Every(7200, workspace="a")], []) as kit:
        kit.skip(timedelta(hours=2))
        for workspace, run_id in [("a", "job-20300101T010000Z"), ("b", "job-20300101T010000Z")]:
            assert kit.client.run(run_id, workspace=workspace).describe().status == "COMPLETED"
        assert kit.client.run("job-2-20300101T020000Z", workspace="a").describe().status == "COMPLETED"


def test_two_schedules_of_one_name_are_refused():
    with pytest.raises(headrace.ConfigError, match="two schedules named n"):
        kit_with([Every(5, name="n"), Every(6, name="n")], [])


def test_a_pause_outlasts_a_deploy_and_its_ticks_are_dropped():
    events = []
    with kit_with(Every(3600), events) as kit:
        control, call = ScheduleOperations(kit._connection), kit._world.call
        call(control.pause("default", "job"))
        kit.deploy(app_with(Every(1800), events))
        kit.skip(timedelta(hours=3, minutes=10))
        call(control.resume("default", "job"))
        kit.skip(timedelta(minutes=21))
    assert events == ["began 0400", "ended 0400"]


def test_an_operators_schedule_needs_no_code_of_its_own():
    events = []
    with kit_with(None, events) as kit:
        control, call = ScheduleOperations(kit._connection), kit._world.call
        call(control.set("acme", "report", Every(3600).plan("job")))
        kit.skip(timedelta(hours=1))
        call(control.delete("acme", "report"))
        kit.skip(timedelta(hours=2))
    assert events == ["began 0100", "ended 0100"]


class Replicas:
    """The schedule chore alone, several times over. What it starts stays in the broker to be counted."""

    def __init__(self):
        self.server, self.cluster, self.reads, self.started = MemoryServer(), MemoryCluster(1), 0, 0
        self.cluster.create_topic("WorkFlow")

    async def start(self, schedule, hang_at_write=None):
        replicas, writes = self, 0

        class Faulty:
            async def around(self, operation):
                nonlocal writes
                replicas.reads += 1
                writes += operation.writes
                if operation.writes and writes == hang_at_write:
                    await asyncio.sleep(3600)
                return await super().around(operation)

        class Database(Faulty, MemoryDatabase): ...

        class Broker(Faulty, MemoryBroker): ...

        self.started += 1
        store, broker = Store(Database(self.server)), Broker(self.cluster)
        parts = executor_on(
            store,
            broker,
            name=f"r{self.started}",
            app=app_with(schedule),
            on_error=lambda error: parts.tasks.fail(error),
        )
        schedules = ScheduleTicker(store, broker, parts.catalog, parts.metrics, parts.stamps, parts.policy.is_erased)
        await schedules.start()
        parts.supervision.keep("chore", "schedules", schedules.tick, 0.5)
        return parts.tasks

    def ticks(self):
        """As minutes and seconds."""
        return [record.key.decode()[-5:-1] for record in self.cluster.records("WorkFlow")]

    async def stored(self):
        return [state async for page in ScheduleStore(MemoryDatabase(self.server)).pages() for state in page]


def on_replicas(test):
    virtual_loop.run(test(Replicas()))


def test_three_replicas_send_each_tick_once_and_idle_cheaply():
    @on_replicas
    async def _(replicas):
        for _ in range(3):
            await replicas.start(Every(60, overlap="allow"))
        await asyncio.sleep(181)
        assert replicas.ticks() == ["0100", "0200", "0300"]
        replicas.reads = 0
        await asyncio.sleep(50)
        assert replicas.reads <= 3 * 16


@pytest.mark.parametrize("write", range(2, 8))
def test_no_tick_is_lost_wherever_a_replica_freezes(write):
    @on_replicas
    async def _(replicas):
        await replicas.start(Every(10, overlap="allow", catch_up="all"), hang_at_write=write)
        await asyncio.sleep(35)
        await replicas.start(Every(10, overlap="allow", catch_up="all"))
        await asyncio.sleep(10)
        assert sorted(set(replicas.ticks())) == ["0010", "0020", "0030", "0040"]


@pytest.mark.parametrize(
    ("catch_up", "expected"), [("latest", ["1500"]), ("skip", []), ("all", ["0500", "1000", "1500"])]
)
def test_missed_ticks_follow_the_catch_up_rule(catch_up, expected):
    @on_replicas
    async def _(replicas):
        schedule = Cron("*/5 * * * *", overlap="allow", catch_up=catch_up)
        (await replicas.start(schedule)).close()
        await asyncio.sleep(17 * 60)
        await replicas.start(schedule)
        await asyncio.sleep(3 * 60 + 1)
        assert replicas.ticks() == [*expected, "2000"]


def test_catching_up_is_bounded():
    @on_replicas
    async def _(replicas):
        schedule = Every(1, overlap="allow", catch_up="all")
        (await replicas.start(schedule)).close()
        await asyncio.sleep(365 * 86_400)
        await replicas.start(schedule)
        await asyncio.sleep(0.1)
        assert len(replicas.ticks()) == MAX_CATCH_UP


def test_a_removed_schedule_stops_with_its_last_replica_and_is_then_forgotten():
    @on_replicas
    async def _(replicas):
        old = await replicas.start(Every(300, overlap="allow"))
        await replicas.start(None)
        await asyncio.sleep(610)
        old.close()
        await asyncio.sleep(600)
        assert (replicas.ticks(), await replicas.stored()) == (["0500", "1000"], [])


def test_the_new_plan_wins_even_if_an_old_replica_restarts_last():
    @on_replicas
    async def _(replicas):
        await replicas.start(Every(240, overlap="allow"))
        (await replicas.start(Every(180, overlap="allow"))).close()
        await asyncio.sleep(490)
        assert replicas.ticks() == ["0400", "0800"]
