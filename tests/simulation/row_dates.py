"""A row's date starts one run, at the time that its newest event names, whichever lanes its events take."""

import asyncio

import msgspec

import headrace
from headrace.engine.rules import row_dates
from headrace.fleet.triggers import date_firing, date_writer
from headrace.model.messages import RowMessage, encode_message
from headrace.model.records import Outgoing
from headrace.model.topics import ROW_LANES
from headrace.store import row_dates as stored
from tests.simulation.app import app
from tests.simulation.users import raw
from tests.simulation.violations import expect

_LATER_MS = 12_000


@app.workflow(trigger=headrace.OnRowDate("plain", "due"))
async def on_date(ctx, change: headrace.RowChange):
    pass


@app.workflow(trigger=headrace.OnRowDate("asked", "due", when=lambda change: change.row["open"]))
async def on_open_date(ctx, change: headrace.RowChange):
    pass


def _send(user, worksheet, row_id, at, due, event="updated", open=True):
    world, row = user.world, raw({"due": due, "open": open, "paid": False})
    message = RowMessage(
        workspace=user.name, worksheet=worksheet, id=user.new_id(), row_id=row_id, event=event, row=row
    )
    for _ in range(1 + (user.chance.random() < world.faults.repeat)):
        record = Outgoing(user.chance.choice(ROW_LANES), row_id.encode(), encode_message(message), None, at)
        world.later(user.chance.choice([0, 0, 0.5]), world.cluster.append, record)


async def dates(user):
    world, sheet = user.world, user.chance.choice(["plain", "asked"])
    now = world.store.now()
    stale, wanted = now + _LATER_MS, {}
    for row_id in ("soon", "sooner"):
        wanted[row_id] = now + user.chance.randint(1, 3000)
        _send(user, sheet, row_id, now, wanted[row_id])
    for row_id in ("moved", "deleted", "closed"):
        _send(user, sheet, row_id, now - 2, stale)
        _send(user, sheet, row_id, now - 1, stale)
    wanted["moved"] = stale + 500
    _send(user, sheet, "moved", now, wanted["moved"])
    _send(user, sheet, "deleted", now, stale, "deleted")
    _send(user, sheet, "closed", now, stale if sheet == "asked" else None, open=False)
    await user.pause(3)
    for row_id in ("soon", "sooner"):
        _send(user, sheet, row_id, world.store.now(), wanted[row_id])
    await user.until(world.is_calm, "nothing lost")
    all_read_in_time = world.store.now() < stale
    await asyncio.sleep(max(0, wanted["moved"] - world.store.now()) / 1000)
    pending = {"workspace": user.name, "due": {"$exists": True}}
    await user.until(lambda: not world.server.count("dates", pending) and world.is_calm(), "never stuck", "dates")
    started = []
    for run in user.runs():
        change = msgspec.json.decode(run.head()["input"])
        expect("in order", run.head()["created"] >= change["row"]["due"], "started before its date", run)
        if change["row"]["due"] == stale:
            expect("in order", not all_read_in_time, "started for a date that had been changed", change)
        else:
            started.append((change["row_id"], change["row"]["due"]))
        await run.completes()
    expect("recorded once", sorted(started) == sorted(wanted.items()), "runs and dates differ", started, wanted)


def with_the_last_event_read_winning(monkeypatch):
    def follow(old, change, now, *, has_room):
        return row_dates.follow(old and msgspec.structs.replace(old, at=0), change, now, has_room=has_room)

    monkeypatch.setattr(date_writer, "follow", follow)


def with_dates_written_unchecked(monkeypatch):
    replacement = stored._replacement
    monkeypatch.setattr(stored, "_replacement", lambda old, new: replacement(old, new)._replace(where={"_id": old.key}))


def with_dates_marked_before_they_are_sent(monkeypatch):
    send = date_firing.DateFirer._send

    async def mark_first(self, dates, flows):
        await self._dates.mark_fired(dates, "early", 2**60)
        return await send(self, dates, flows)

    monkeypatch.setattr(date_firing.DateFirer, "_send", mark_first)
