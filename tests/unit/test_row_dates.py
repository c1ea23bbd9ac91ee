"""`OnRowDate` in the kit."""

import json
from datetime import UTC, datetime, time, timedelta
from itertools import permutations

import pytest

import headrace
from headrace import OnRow, OnRowDate, RowChange
from headrace.engine.rules.date_times import firing_time
from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.model.durations import to_datetime
from headrace.model.records import Outgoing
from headrace.model.topics import DEAD_LETTER, MAIN, ROW_LANES, ROWS, ROWS_BATCH, ROWS_ROUTER
from headrace.testing import Kit
from tests.support.personal import new_key

START = datetime(2027, 3, 1, tzinfo=UTC)
NOW_MS = int(START.timestamp() * 1000)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
BERLIN = {"tz": "Europe/Berlin"}


def app_with(*triggers, then=None, **options):
    app = headrace.App()
    app.fired = []

    @app.step
    async def note(change: RowChange):
        app.fired.append((change.row_id, change.row))
        if then:
            then(change, headrace.current_step().cause)

    @app.workflow(trigger=triggers, **options)
    async def remind(ctx, change: RowChange):
        await ctx.step(note, change)

    return app


def edit(kit, row_id, hours, workspace="default", id=None, **more):
    row = {"due": START + hours * HOUR, **more}
    kit.client.rows.changed("deals", row_id, "updated", row, workspace=workspace, id=id)


def produce(kit, lane, at_ms, **message):
    record = Outgoing(lane, b"k", json.dumps({"worksheet": "deals", **message}).encode(), None, at_ms)
    kit._world.call(kit._connection.broker.send([record]))


def event(hours, row_id="1", **more):
    return {"row_id": row_id, "event": "updated", "row": {"due": (START + hours * HOUR).isoformat(), **more}}


def fired(app):
    return [row_id for row_id, _ in app.fired]


def counted(kit, outcome):
    registry = kit._world._worker.executor.metrics.registry
    return registry.get_sample_value("headrace_row_dates_total", {"workflow": "remind", "outcome": outcome})


def pending(kit, workspace=None):
    return kit._world.call(kit._connection.counts.waiting(workspace))["date"]


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ("2027-03-05T10:00:00.250Z", {}, "2027-03-05T10:00:00.250"),
        (" 2027-03-05t10:00z ", BERLIN, "2027-03-05T10:00"),
        ("2027-03-05T10:00:00+0530", {}, "2027-03-05T04:30"),
        ("2027-03-05 10:00:00", BERLIN, "2027-03-05T09:00"),
        ("2027-03-05", {"tz": "America/New_York", "at": "9:00"}, "2027-03-05T14:00"),
        ("2027-03-05T23:30:00Z", {**BERLIN, "at": time(9)}, "2027-03-06T08:00"),
        *((each, {}, "2027-03-01") for each in (NOW_MS, NOW_MS / 1000, {"$date": NOW_MS}, {"$date": "2027-03-01"})),
        ({"$date": {"$numberLong": str(NOW_MS)}}, {}, "2027-03-01"),
        # Berlin's clocks go forward on 28 March, and back on 31 October.
        ("2027-03-30", {**BERLIN, "offset": -3 * DAY, "at": "09:00"}, "2027-03-27T08:00"),
        ("2027-03-30", {**BERLIN, "offset": -2 * DAY, "at": "09:00"}, "2027-03-28T07:00"),
        ("2027-03-28T10:00:00Z", {**BERLIN, "offset": -DAY}, "2027-03-27T11:00"),
        ("2027-03-28T02:00:00Z", {**BERLIN, "offset": -2 * HOUR}, "2027-03-28T00:00"),
        ("2027-03-28", {**BERLIN, "at": "02:30"}, "2027-03-28T01:30"),
        ("2027-10-31", {**BERLIN, "at": "02:30"}, "2027-10-31T00:30"),
        ("2027-10-31T01:30:00Z", BERLIN, "2027-10-31T01:30"),
    ],
)
def test_the_time(value, options, expected):
    found = firing_time(OnRowDate("deals", "due", **options), value)
    assert to_datetime(found) == datetime.fromisoformat(expected).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    "value", ["03/04/2027", "2027-02-30", "1767225600", 20270305, 46000, True, 1e300, [], {"$date": []}, "9999-12-31"]
)
def test_what_is_not_a_date(value):
    assert firing_time(OnRowDate("deals", "due", offset=DAY), value) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"field": "a..b"}, "not a field"),
        ({"offset": -3}, "timedelta"),
        ({"at": "9am"}, "time of day"),
        ({"at": "24:00"}, "time of day"),
        ({"at": "09:00", "offset": HOUR}, "whole days"),
        ({"tz": "Berlin"}, "IANA"),
        ({"past": True}, "'skip' or 'fire'"),
        ({"when": lambda: 1}, "one argument"),
    ],
)
def test_a_bad_trigger_is_refused(options, cause):
    with pytest.raises(headrace.ConfigError, match=cause):
        OnRowDate("deals", **{"field": "due", **options})


@pytest.mark.parametrize("when", [None, lambda change: True])
def test_it_follows_edits_and_deletion_and_fires_once_with_the_latest_row(when):
    with Kit(app := app_with(OnRowDate("deals", "due", offset=-HOUR, when=when)), start=START) as kit:
        for row_id in ("kept", "later", "sooner", "deleted", "emptied", "garbled"):
            edit(kit, row_id, 3)
        edit(kit, "kept", 3, name="new")
        edit(kit, "later", 5)
        edit(kit, "sooner", 2)
        kit.client.rows.changed("deals", "deleted", "deleted")
        kit.client.rows.changed_many("deals", [{"row_id": "emptied", "event": "updated", "row": {"due": None}}])
        kit.client.rows.changed("deals", "garbled", "updated", {"due": "soon"})
        assert (pending(kit), counted(kit, "missing"), counted(kit, "unreadable")) == (3, 1, 1)
        kit.skip(2 * HOUR - timedelta(seconds=1))
        assert fired(app) == ["sooner"]
        kit.skip(3)
        assert app.fired[1][1]["name"] == "new"
        edit(kit, "kept", 3, name="newer")
        kit.skip(DAY)
        assert (fired(app), pending(kit)) == (["sooner", "kept", "later"], 0)
        edit(kit, "kept", 30)
        kit.skip(32 * DAY)
        assert fired(app)[3:] == ["kept"]
        assert not kit._world.server.find("dates", {})


def test_the_newest_event_wins_in_any_order_on_any_lane():
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START) as kit:
        for number, order in enumerate(permutations(range(3))):
            for age, lane in zip(order, ROW_LANES, strict=True):
                produce(kit, lane, NOW_MS - age, **event(2 + age, f"moved{number}", age=age))
                produce(kit, lane, NOW_MS - age, **event(1, f"gone{number}") | ({} if age else {"event": "deleted"}))
        kit.skip(DAY)
        assert sorted((row_id, row["age"]) for row_id, row in app.fired) == [(f"moved{n}", 0) for n in range(6)]


def test_a_repeated_event_or_a_clock_far_ahead_overrides_nothing():
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START) as kit:
        produce(kit, ROWS, NOW_MS + 10**10, **event(3))
        for hours, id in ((1, "first"), (2, "second"), (1, "first")):
            kit.skip(1)
            edit(kit, "1", hours, id=id, by=id)
        kit.skip(DAY)
        assert [row["by"] for _, row in app.fired] == ["second"]


def test_a_past_date_is_skipped_unless_it_was_to_come_at_its_event():
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START) as kit:
        edit(kit, "past", -1)
        produce(kit, ROWS, NOW_MS - 7_200_000, **event(-1, "read late"))
        edit(kit, "overtaken", -1)
        produce(kit, ROWS_ROUTER, NOW_MS - 7_200_000, **event(-1, "overtaken"))
        kit.skip(5)
        assert (sorted(fired(app)), counted(kit, "past")) == (["overtaken", "read late"], 2)


def test_a_past_date_fires_once_if_asked_however_much_later_its_row_is_edited():
    with Kit(app := app_with(OnRowDate("deals", "due", past="fire")), start=START) as kit:
        for _ in range(3):
            edit(kit, "1", -1)
            kit.skip(400 * DAY)
        assert fired(app) == ["1"]


def test_when_is_asked_at_each_edit_and_a_failure_can_be_redriven():
    rates = {"open": True, "won": False}
    with Kit(app := app_with(OnRowDate("deals", "due", when=lambda c: rates[c.row["stage"]])), start=START) as kit:
        for row_id, stages in {"won": ("open", "won"), "reopened": ("won", "open"), "odd": ("open", "odd")}.items():
            for stage in stages:
                edit(kit, row_id, 1, stage=stage)
        kit.skip(DAY)
        assert (fired(app), [letter.code for letter in kit.dead_letters]) == (["reopened"], ["TRIGGER_FAILED"])
        rates["odd"] = True
        redrive(kit)
        assert fired(app) == ["reopened", "odd"]


def redrive(kit):
    for letter in kit._world.cluster.records(DEAD_LETTER):
        at_ms = int(letter.headers.pop("x-origin-timestamp"))
        kit._world.call(kit._connection.broker.send([Outgoing(ROWS, letter.key, letter.value, letter.headers, at_ms)]))
    kit.skip(5)


def test_a_date_waits_while_its_change_waits_for_when(monkeypatch):
    with Kit(app := app_with(OnRowDate("deals", "due", when=lambda c: c.row["open"])), start=START) as kit:
        edit(kit, "closed", 0.002, open=True)
        edit(kit, "renamed", 0.002, open=True)
        held = []
        with monkeypatch.context() as patch:
            patch.setattr(LocalSandbox, "submit", lambda *arguments: held.append(arguments))
            edit(kit, "closed", 0.002, open=False)
            edit(kit, "renamed", 0.002, open=True, name="new")
            kit.skip(15)
        assert not app.fired
        for arguments in held:
            LocalSandbox.submit(*arguments)
        kit.skip(5)
        assert fired(app) == ["renamed"]


def test_a_date_waits_while_its_change_waits_for_the_router(monkeypatch):
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START, worksheets={"flood": "2/s"}) as kit:
        edit(kit, "1", 0.002)
        edit(kit, "2", 0.002)
        busy, _ = kit._world._worker._readers[-1]
        kit._world.call(busy.acquire())
        kit.client.rows.changed_many("deals", [event(0.001), {"row_id": "1", "event": "deleted"}, event(0.002, "2")])
        kit.skip(15)
        assert (len(kit._world.cluster.records(ROWS_ROUTER)), app.fired) == (1, [])
        busy.release()
        kit.skip(5)
        assert fired(app) == ["2"]


@pytest.mark.parametrize("when", [None, lambda change: True])
def test_a_backfill_sets_dates_alone_and_yields_to_changes(when):
    with Kit(app := app_with(OnRowDate("deals", "due", when=when), OnRow("deals", "updated")), start=START) as kit:
        kit.client.rows.changed("deals", "deleted", "deleted")
        rows = [event(1), event(1, "deleted"), event(-1, "past"), {"row_id": "bare", "event": "updated"}]
        for age in (60_000, 50_000):
            produce(kit, ROWS_BATCH, NOW_MS - age, rows=[], existing=rows)
        kit.skip(60)
        assert (app.fired, len(kit._world.server.find("dates", {}))) == ([], 2)
        kit.skip(DAY)
        assert fired(app) == ["1"]


@pytest.mark.parametrize(("allow_self", "step", "runs"), [(False, DAY, 1), (True, DAY, 15), (True, DAY / 86400, 10)])
def test_the_loop_guard(allow_self, step, runs):
    def move_on(change, cause):
        row = {"due": (kit.now + step).isoformat()}
        message = {"worksheet": "deals", "row_id": "1", "event": "updated", "row": row, "cause": cause}
        kit._world.cluster.append(Outgoing(ROWS, b"k", json.dumps(message).encode()))

    with Kit(app := app_with(OnRowDate("deals", "due", allow_self=allow_self), then=move_on), start=START) as kit:
        edit(kit, "1", 1)
        kit.skip(15 * DAY)
        assert len(app.fired) == runs
        assert [letter.code for letter in kit.dead_letters] == ["LOOP_DETECTED"] * (runs == 10)


def test_a_workflows_own_write_keeps_its_other_date():
    with Kit(app := app_with(OnRowDate("deals", "due", offset=-HOUR), OnRowDate("deals", "due")), start=START) as kit:
        edit(kit, "1", 2)
        kit.skip(1.5 * HOUR)
        produce(kit, ROWS, None, **event(2, reminded=True), cause=["remind"])
        kit.skip(DAY)
        assert [row.get("reminded") for _, row in app.fired] == [None, True]


def test_the_cap_is_each_workspaces_own_and_loses_nothing():
    with Kit(app := app_with(OnRowDate("deals", "due", when=bool)), start=START, max_pending_dates=2) as kit:
        for row_id in "123":
            edit(kit, row_id, 1)
        edit(kit, "2", 2)
        edit(kit, "other", 3, "other")
        assert (pending(kit, "default"), [letter.code for letter in kit.dead_letters]) == (2, ["LIMIT_EXCEEDED"])
        kit.skip(DAY)
        redrive(kit)
        assert fired(app) == ["1", "2", "other", "3"]


def test_workspaces_take_turns(monkeypatch):
    monkeypatch.setattr("headrace.fleet.triggers.date_firing._A_TURN", 5)
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START) as kit:
        for row_id in range(30):
            edit(kit, row_id, 1, "a loud one")
        edit(kit, "quiet", 1, "quiet")
        kit.skip(DAY)
        order = [json.loads(record.value)["workspace"] for record in kit._world.cluster.records(MAIN)]
        assert (order.index("quiet"), len(app.fired)) == (5, 31)


def test_its_runs_are_paused_locked_debounced_and_batched_like_any():
    app, batches = headrace.App(), []
    debounce, batch = headrace.Debounce(lambda change: change.row["team"]), headrace.Batch()

    @app.step
    async def note(teams):
        batches.append(sorted(teams))

    @app.workflow(trigger=OnRowDate("deals", "due"), debounce=debounce, batch=batch, lock=headrace.Lock())
    async def remind(ctx, changes: list[RowChange]):
        await ctx.step(note, [change.row["team"] for change in changes])

    with Kit(app, start=START) as kit:
        kit.client.workflows.pause("remind")
        for row_id, team in enumerate("aab"):
            edit(kit, row_id, 0.01, team=team)
        kit.skip(120)
        assert not batches
        kit.client.workflows.resume("remind")
        kit.skip(10)
        assert batches == [["a", "b"]]


def test_dates_are_encrypted_and_erased():
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START, encryption={"keys": [new_key()]}) as kit:
        for workspace, name in (("gone", "secret"), ("stays", "first secret"), ("stays", "second secret")):
            edit(kit, "secret id", 1, workspace, name=name)
            assert "secret" not in repr(kit._world.server.find("dates", {}))
        kit.client.workspaces.erase("gone")
        assert [each["workspace"] for each in kit._world.server.find("dates", {})] == ["stays"]
        kit.skip(DAY)
        assert [row["name"] for _, row in app.fired] == ["second secret"]


def test_a_removed_triggers_dates_are_dropped():
    with Kit(app_with(OnRowDate("deals", "due")), start=START) as kit:
        edit(kit, "of a flow that is gone", 1)
        for each in kit._world.server.collections["dates"].documents.values():
            del each["of_app"]
        edit(kit, "of the app", 1)
        kit.deploy(app := app_with())
        kit.skip(3 * HOUR)
        assert (fired(app), pending(kit)) == ([], 0)


def test_a_damaged_date_stops_no_other():
    with Kit(app := app_with(OnRowDate("deals", "due")), start=START) as kit:
        edit(kit, "damaged", 0.01)
        for each in kit._world.server.collections["dates"].documents.values():
            each["at"] = "text"
        edit(kit, "damaged", 0.01)
        edit(kit, "sound", 0.02)
        kit.skip(200)
        assert fired(app) == ["sound"]
