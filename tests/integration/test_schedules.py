"""Schedules on real replicas that are killed, frozen and stopped, and the commands that control them."""

import time
from datetime import datetime

import headrace
from tests.support import wait_for

APP = "tests.apps.clockwork:app"


def seconds_of(ledger, event):
    """The tick of each run that executed, however often a kill made its step repeat."""
    runs = {entry["key"]: entry["run_id"] for entry in ledger.entries(event)}
    return sorted(round(datetime.fromisoformat(run_id.rpartition("-")[2]).timestamp()) for run_id in runs.values())


def test_one_run_per_tick_through_kills_freezes_and_a_full_stop(fleet, ledger):
    def after_another_tick():
        now = time.time()
        wait_for(lambda: max(seconds_of(ledger, "all"), default=0) > now, 90, what="a later tick")

    killed, frozen, last = fleet.start_many(3, APP)
    after_another_tick()
    killed.kill()
    frozen.freeze()
    after_another_tick()
    frozen.thaw()
    after_another_tick()
    for worker in (frozen, last):
        worker.terminate(wait=False)
    assert (frozen.wait(), last.wait()) == (0, 0)
    stopped = int(time.time())
    wait_for(lambda: time.time() > stopped + 4)
    restarted = int(time.time())
    fleet.start(APP)
    after_another_tick()

    first, final = seconds_of(ledger, "all")[0], seconds_of(ledger, "all")[-1]
    wait_for(lambda: set(seconds_of(ledger, "all")) >= set(range(first, final)), 90, what="every tick's run")
    assert [tick for tick in seconds_of(ledger, "all") if first <= tick < final] == list(range(first, final))
    wait_for(lambda: max(seconds_of(ledger, "latest")) >= restarted)
    latest = seconds_of(ledger, "latest")
    assert len(latest) == len(set(latest))
    assert not [tick for tick in latest if stopped < tick < restarted]


def test_the_commands(fleet, ledger, cli, settings):
    def listed():
        return {row["name"]: row for row in cli("schedules", "list", "-w", "acme", "--json").json()}

    fleet.start("tests.apps.clockwork:quiet", delivery__dead_after_seconds=10)
    cli("schedules", "set", "poll", "--workflow", "yearly", "--every", "1s", "--input", '"polled"', "-w", "acme")
    cli("schedules", "pause", "yearly", "-w", "acme")
    rows = listed()
    assert [rows["yearly"][column] for column in ("when", "state", "next", "by")] == [
        "0 0 1 1 * Europe/Berlin",
        "paused",
        None,
        "code",
    ]
    assert [rows["poll"][column] for column in ("when", "state", "by")] == ["every 1s", "active", "operator"]
    ledger.wait("polled")

    run_id = cli("schedules", "trigger", "yearly", "-w", "acme", "--json").json()["run_id"]
    with headrace.Client(settings) as client:
        assert client.run(run_id, workspace="acme").result(60) == "new year"
    assert "12-31 23:00" in cli("schedules", "resume", "yearly", "-w", "acme").stderr
    cli("schedules", "delete", "poll", "-w", "acme")
    for arguments, cause in [
        (("delete", "yearly", "-w", "acme"), "comes from the app's code"),
        (("pause", "poll", "-w", "acme"), "has no schedule poll"),
        (("set", "bad", "--cron", "0 25 * * *"), "bad hour"),
    ]:
        refused = cli("schedules", *arguments, check=False)
        assert refused.returncode == 1
        assert cause in refused.stderr
