import asyncio

from headrace import Client
from headrace.model.errors import Unavailable
from headrace.model.runs import Head, Status, order_at, scoped
from headrace.model.topics import MAIN, PROCESS, ROUTER


def head(index, now, **fields):
    """A stored run, a millisecond older than the one before."""
    values = {"workspace": "w", "workflow": "flow", "status": Status.COMPLETED, "lane": PROCESS, **fields}
    order, run_id = f"{order_at(now - index)}0", f"r{index}"
    key = scoped(values["workspace"], run_id)
    return Head(key=key, v=1, run_id=run_id, order=order, created=now - index, epoch=0, attempt=1, mail=0, **values)


def test_commands_work_before_any_worker_has(settings, command_with):
    command = command_with(settings)
    for listing in ("runs list", "workflows list", "limits show", "locks list", "dead-letters list", "lag"):
        assert command(*listing.split(), "--json").json() == []
    assert command("limits", "show", "default", "--json").json()["soft"] == "unlimited"
    assert command("runs", "retry", "--all", "--json").json()["matched"] == 0
    assert command("dead-letters", "redrive", "--all", "--json").json()["matched"] == 0
    assert command("limits", "set", "acme", "--hard", "9/h", "--json").json()["hard_left"] == 9
    assert "check the spelling" in command("workflows", "pause", "flow").stderr
    assert command("workflows", "list", "--json").json()[0]["paused"]
    command("locks", "set", "k")
    assert command("locks", "unset", "k", "--json").json()["freed"]
    assert command("locks", "get", "k").stdout == "free\n"


def test_a_first_start_makes_the_topics_and_every_backlog_adds_up(settings, command_with, connect):
    with Client(settings) as client:
        client.start_many("flow", range(5))
    on = connect(settings)
    on.call(on.connection.prepare())
    now = on.connection.store.now() - 60_000
    held = [head(index, now, status=Status.NOT_STARTED, hold="w/flow") for index in range(3)]
    due = [head(index, now, status=Status.ENQUEUED, due=now) for index in range(3, 5)]
    sleeping = head(5, now, status=Status.WAITING, due=now + 3_600_000)
    on.call(on.connection.store.heads.insert([*held, *due, sleeping]))

    command = command_with(settings)
    rows = command("lag", "--json").json()
    topics = {
        name: {row["topic"].removeprefix(settings.kafka.topic_prefix) for row in rows if row[name]}
        for name in ("lag", "held", "due")
    }
    assert topics == {"lag": {MAIN}, "held": {ROUTER}, "due": {PROCESS}}
    # On a machine so slow that the first send timed out, it was repeated.
    assert [sum(row[name] for row in rows) for name in topics] in ([5, 3, 2], [10, 3, 2])
    assert "HELD 3, DUE 2, parked 0; the oldest held run arrived 1." in command("lag").stdout


def test_an_outage_is_unavailable(mongo_proxy, kafka_proxy, connect):
    no_mongo, no_kafka = connect(mongo_proxy.settings), connect(kafka_proxy.settings)
    mongo_proxy.cut()
    kafka_proxy.cut()

    async def ask_everything():
        asked = [
            no_mongo.runs.list(),
            no_mongo.runs.show("a"),
            no_mongo.backlog.show(),
            no_mongo.limits.set("w", soft="1/s"),
            no_mongo.workflows.list(),
            no_mongo.locks.set("k"),
            no_kafka.backlog.show(),
            no_kafka.dead_letters.list(),
        ]
        return await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), 60)

    assert [type(outcome) for outcome in no_mongo.call(ask_everything())] == [Unavailable] * 8
