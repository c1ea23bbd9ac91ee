"""Limits, switches and schedules, from Python."""

import asyncio
from datetime import timedelta

import pytest

import headrace
from headrace import BadInput, Refused
from headrace.testing import Kit
from tests.unit.test_finding import START

app = headrace.App()


@app.workflow
async def echo(ctx, value):
    return value


@app.workflow(schedule=headrace.Cron("0 2 * * *"))
async def nightly(ctx) -> None: ...


@pytest.fixture
def kit():
    with Kit(app, start=START) as made:
        yield made


def test_a_limit_holds_runs_until_it_is_reset(kit):
    limits = kit.client.limits
    assert limits.set("acme", soft="2/d").soft == "2/d"
    limits.set("Acorn", hard="9/d")
    kit.skip(2)
    runs = kit.client.start_many(echo, range(5), workspace="acme")
    shown = limits.get("acme")
    assert (shown.held, shown.soft_left, shown.hard, shown.fleet_soft) == (3, 0, "5000/h", "100/min")
    assert [each.workspace for each in limits.list(search=" AC", sort="held")] == ["acme", "Acorn"]
    assert not limits.reset("acme").custom
    assert [run.result(60) for run in runs] == [0, 1, 2, 3, 4]
    with pytest.raises(BadInput, match="`soft`: 100 is not a rate"):
        limits.set("acme", soft=100)
    for part in (limits, kit.client.workflows):
        with pytest.raises(BadInput, match="`search` must be text"):
            part.list(search=3)


@pytest.mark.parametrize(("given", "other"), [("soft", "hard"), ("hard", "soft")])
def test_one_limit_on_the_default_workspace_leaves_the_other_as_it_was_shown(kit, given, other):
    assert getattr(kit.client.limits.get("default"), other) == "unlimited"
    after = kit.client.limits.set("default", **{given: "7/min"})
    assert (getattr(after, given), getattr(after, other), after.fleet_hard) == ("7/min", "unlimited", "unlimited")
    assert getattr(kit.client.limits.set("default", **{other: "9/min"}), given) == "7/min"


def test_the_default_workspace_keeps_a_limit_that_the_settings_gave_it():
    with Kit(app, throttle={"hard": "50/h"}) as kit:
        assert kit.client.limits.set("default", soft="7/min").hard == "50/h"


@pytest.mark.parametrize(("on", "off", "state"), [("pause", "resume", "paused"), ("disable", "enable", "disabled")])
def test_turning_a_switch_off_everywhere_spares_or_names_workspaces_own(kit, on, off, state):
    workflows = kit.client.workflows
    getattr(workflows, on)(echo, workspace="acme")
    getattr(workflows, on)("echo")
    assert getattr(workflows.get(echo, workspace="acme"), f"{state}_everywhere")
    spared = getattr(workflows, off)(echo, keep_own=True)
    assert (getattr(spared, state), getattr(spared, f"{state}_in"), spared.ended_in) == (False, ["acme"], [])
    ended = getattr(workflows, off)(echo)
    assert (getattr(ended, f"{state}_in"), ended.ended_in) == ([], ["acme"])


def test_a_pause_holds_runs_for_its_duration_and_a_purge_cancels_them(kit):
    workflows = kit.client.workflows
    workflows.pause(echo, duration=timedelta(minutes=1))
    kit.skip(2)
    purged = kit.client.start(echo, 1, workspace="acme")
    kept = kit.client.start(echo, 2)
    assert [(each.workflow, each.held) for each in workflows.list(search="CH")] == [("echo", 2)]
    assert workflows.purge(echo, workspace="acme").done == 1
    assert (kept.result(), purged.describe().status) == (2, "CANCELLED")
    assert kit.now >= START + timedelta(minutes=1)
    assert workflows.slow(echo).slow
    assert not workflows.slow(echo, None).slow


def test_a_schedule_is_made_paused_triggered_and_deleted(kit):
    schedules, acme = kit.client.schedules, {"workspace": "acme"}
    made = schedules.set(echo, headrace.Every(3600, name="report", input=7, **acme))
    assert (made.next, made.by, made.every_seconds) == (START + timedelta(hours=1), "operator", 3600)
    kit.skip(timedelta(hours=1, minutes=1))
    assert kit.client.run(schedules.get("report", **acme).last_run, **acme).result(60) == 7
    assert schedules.pause("report", **acme).state == "paused"
    kit.skip(timedelta(hours=3))
    assert schedules.trigger("report", **acme).result(60) == 7
    assert kit.client.runs.count(**acme) == 2
    assert schedules.resume("report", **acme).next == START + timedelta(hours=5)
    assert [(each.name, each.by) for each in schedules.list()] == [("report", "operator"), ("nightly", "code")]
    schedules.delete("report", **acme)
    assert schedules.get("report", **acme) is None
    with pytest.raises(Refused, match="comes from the app's code"):
        schedules.set(nightly, headrace.Every(60))
    with pytest.raises(TypeError, match=r"headrace\.Cron"):
        schedules.set(echo, "0 2 * * *")


def test_the_async_client_has_the_same_parts(kit):
    async def use(client):
        run = await client.schedules.trigger("nightly")
        await run.result(60)
        return (await client.limits.set("acme", hard="1/h")).hard, (await client.workflows.disable(echo)).disabled

    assert asyncio.run(use(kit.async_client)) == ("1/h", True)
