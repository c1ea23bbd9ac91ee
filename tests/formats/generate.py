"""Write the fixtures that are missing: `python -m tests.formats.generate`. An existing one is never replaced."""

import asyncio
import json
import sys
import tempfile
from contextlib import ExitStack, suppress
from datetime import date
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

from pydantic import SecretStr

from headrace import Client, Cron
from headrace.broker.kafka import KafkaBroker
from headrace.model.records import Outgoing
from headrace.model.runs import STORED_FORMAT
from headrace.model.topics import MAIN
from headrace.stack.native import throwaway_stack
from tests.formats import fixture
from tests.formats.app import WITHOUT_LATE
from tests.formats.date_forms import leave_dates
from tests.formats.fixture import shortcut_forms
from tests.formats.flow_forms import leave_a_flow_with_forms_and_a_webhook, leave_a_receipt_and_a_flows_date
from tests.formats.group_forms import leave_starts_in_groups
from tests.formats.hook_forms import leave_a_hook
from tests.formats.limit_forms import leave_steps_at_a_limit
from tests.formats.secret_forms import leave_a_secret
from tests.formats.signal_forms import signal_forms, use_the_signal_forms
from tests.formats.stream_forms import leave_streams_and_a_checkpoint
from tests.integration.fairness.tenant import PATIENT, failure_of, reach, tenants
from tests.support import wait_for
from tests.support.fleet import Fleet
from tests.support.processes import changed
from tests.support.services import named_services, scratch_settings


def leave_runs_of_every_kind(fleet, tenant):
    worker = fleet.start(fixture.APP, "--role", "consumer", env={WITHOUT_LATE: 1}, **PATIENT)
    tenant.start("plain", {"total": 12}, run_id="completed").result(60)
    tenant.start("working", run_id="mid-step")
    fleet.ledger.wait("stuck", run="mid-step")
    for run_id in ("awaiting-signal", "to-cancel"):
        reach(tenant.start("listening", run_id=run_id), "WAITING")
    reach(tenant.start("parent", run_id="awaiting-child"), "WAITING")
    reach(tenant.run("child"), "WAITING")
    holder = tenant.start("locked", run_id="lock-holder")
    fleet.ledger.wait("first", run=holder.id)
    reach(holder, "WAITING")
    reach(tenant.start("locked", run_id="lock-waiter"), "WAITING")
    reach(tenant.start("late", run_id="parked"), "WAITING")
    for run_id in ("failed", "due"):
        failure_of(tenant.start("failing", run_id=run_id))
    tenant.start("slow", run_id="enqueued")
    wait_for(lambda: tenant.count(run_id="enqueued", sent={"$exists": True}))

    basket = tenant.start("Basket", run_id="entity")
    basket.update("add", "saved", id="answered")
    basket.signal("add_slowly", "in hand")
    fleet.ledger.wait("stuck", run="entity")
    basket.signal("put", "unread", id="unread")
    wait_for(lambda: tenant.database.mail.find_one({"_id": f"{tenant.name}/entity/signal:unread"}))

    reach(tenant.start("sleeping", run_id="sleeping"), "WAITING")
    tenant.limit(soft="1/h")
    tenant.start("plain", run_id="last-token").result(60)
    reach(tenant.start("plain", "was held", run_id="held"), "NOT_STARTED")
    worker.kill()

    tenant.run("due").retry()
    tenant.start("plain", "was queued", run_id="queued")
    tenant.run("awaiting-signal").signal("go", "queued signal")
    tenant.run("to-cancel").cancel()
    with suppress(TimeoutError):
        basket.update("add", "queued update", id="queued", timeout=0)


def leave_signals_returned_and_set_aside(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    use_the_signal_forms(fleet, tenant, "")
    assert all(signal_forms(tenant.database))
    reach(tenant.start("undoing", run_id="undoing"), "WAITING")
    reach(tenant.run("undoing-child"), "WAITING")
    worker.kill()


def leave_a_start_with_its_own_time(fleet, tenant):
    start = json.dumps({"workspace": tenant.name, "workflow": "plain", "run_id": "dated"}).encode()

    async def send():
        broker = KafkaBroker(fleet.settings)
        await broker.ensure_topics()
        await broker.send([Outgoing(MAIN, b"dated", start, None, fixture.EVENT_TIME_MS)])
        await broker.close()

    asyncio.run(send())


def leave_a_free_lock_and_a_lease(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    tenant.limit(soft="10000/d")
    reach(tenant.start("locked", run_id="lock-holder"), "WAITING")
    reach(tenant.start("locked", run_id="lock-waiter"), "WAITING")
    assert shortcut_forms(tenant.database) == (True, True)
    worker.kill()


def leave_values_with_their_types(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    tenant.start("typed", SecretStr("stored"), run_id="stored", signal=("first", (Decimal("1.50"), b"\xff")))
    wait_for(lambda: tenant.count(waiting_for="signal go"))
    worker.kill()
    tenant.start("typed", SecretStr("queued"), run_id="queued", signal=("first", {1: date(2030, 1, 1)}))


def leave_forks_at_every_stage(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    origin = tenant.start("explained", run_id="origin")
    for run in (origin, tenant.start("explained", run_id="undone")):
        failure_of(run)
    origin.signal("go", "too late", id="late")
    wait_for(lambda: origin.timeline()[-1].status == "refused")
    fleet.ledger.open_gate("upgraded")
    reach(origin.fork("broken#1", run_id="begun"), "WAITING")
    tenant.limit(soft="1/h")
    tenant.start("plain", run_id="last-token").result(60)
    reach(origin.fork("broken#1", run_id="held"), "NOT_STARTED")
    worker.kill()
    origin.fork("broken#1", run_id="queued")
    origin.restart(run_id="restarted")


def leave_encrypted_runs(fleet, tenant):
    settings = changed(fleet.settings, encryption=fixture.KEYS)
    worker = fleet.start(fixture.APP, encryption=fixture.KEYS, **PATIENT)
    with Client(settings) as tenant.client:
        tenant.start("plain", "stored", run_id="completed").result(60)
        cancelled = tenant.start("listening", run_id="cancelled")
        for run in (cancelled, tenant.start("listening", run_id="listening")):
            reach(run, "WAITING")
        cancelled.cancel()
        reach(cancelled, "CANCELLED")
        tenant.start("Basket", run_id="entity").update("add", "saved", id="answered")
        tenant.run("unborn").signal("go", "unread")
        wait_for(lambda: tenant.database.mail.find_one({"run": f"{tenant.name}/unborn"}))
        tenant.client.locks.set("outside", "its value", ttl=None, workspace=tenant.name)
        tenant.client.schedules.set("plain", Cron("0 0 1 1 *", input="scheduled", workspace=tenant.name))
        worker.kill()
        tenant.start("plain", "queued", run_id="queued")
        tenant.run("listening").signal("go", "queued")


def leave_tombstones_and_a_rule(fleet, tenant):
    worker, client = fleet.start(fixture.APP, **PATIENT), tenant.client
    deleted = tenant.start("plain", "deleted", run_id="deleted")
    for run in (deleted, client.start("plain", workspace="erased"), client.start("plain", workspace="half erased")):
        run.result(60)
    deleted.delete()
    client.retention.set("365000d", workspace=tenant.name, workflow="plain")
    client.workspaces.erase("erased")
    worker.kill()
    client.workspaces.erase("half erased", wait=False)


def leave_a_stream_url(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    tenant.start("plain", run_id="completed").result(60)
    settings = changed(fleet.settings, public_url="https://example.com")
    with Client(settings) as client, patch("secrets.token_urlsafe", return_value=fixture.STREAM_TOKEN):
        client.run("completed", workspace=tenant.name).stream_url("tokens")
    worker.kill()


def leave_a_large_value(fleet, tenant):
    worker = fleet.start(fixture.APP, **PATIENT)
    reach(tenant.start("listening", run_id="large"), "WAITING")
    worker.kill()
    tenant.run("large").signal("go", fixture.LARGE_VALUE)


FIXTURES = {
    f"format-{STORED_FORMAT}": leave_runs_of_every_kind,
    "format-1-signals": leave_signals_returned_and_set_aside,
    "format-1-event-times": leave_a_start_with_its_own_time,
    "format-1-shortcuts": leave_a_free_lock_and_a_lease,
    "format-1-types": leave_values_with_their_types,
    "format-1-reruns": leave_forks_at_every_stage,
    "format-1-encrypted": leave_encrypted_runs,
    "format-1-erased": leave_tombstones_and_a_rule,
    "format-1-dates": leave_dates,
    "format-1-flows": leave_a_flow_with_forms_and_a_webhook,
    "format-1-flow-rows": leave_a_receipt_and_a_flows_date,
    "format-1-hooks": leave_a_hook,
    "format-1-large": leave_a_large_value,
    "format-1-merged": leave_starts_in_groups,
    "format-1-step-limits": leave_steps_at_a_limit,
    "format-1-secrets": leave_a_secret,
    "format-1-stream-urls": leave_a_stream_url,
    "format-1-streams": leave_streams_and_a_checkpoint,
}


def main():
    paths = {fixture.DIRECTORY / f"{name}.jsonl": leave for name, leave in FIXTURES.items()}
    if all(path.exists() for path in paths):
        sys.exit("Every fixture exists. They stand for data that users already have, so they must not change.")
    for path, leave in paths.items():
        if not path.exists():
            write(path, leave)


def write(path, leave):
    with ExitStack() as held:
        settings = held.enter_context(
            scratch_settings(named_services() or held.enter_context(throwaway_stack()).addresses)
        )
        fleet = held.enter_context(Fleet(settings, Path(held.enter_context(tempfile.TemporaryDirectory()))))
        tenant = held.enter_context(tenants(fleet))()
        tenant.name = fixture.WORKSPACE
        leave(fleet, tenant)
        fixture.save(settings, path)


if __name__ == "__main__":
    main()
