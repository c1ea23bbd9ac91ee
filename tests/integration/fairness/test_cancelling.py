"""A run can be cancelled in any state, whichever replica has it."""

from datetime import UTC, datetime, timedelta

import pytest

from headrace.model.controls import FOREVER
from tests.integration.fairness.tenant import APP, PATIENT, failure_of, ids, reach, tenants
from tests.support import wait_for


@pytest.fixture(scope="module")
def replicas():
    return 2


def cancel(run, **options):
    run.cancel(**options)
    assert failure_of(run).code == "CANCELLED"
    assert run.describe().status == "CANCELLED"


def settled(tenant, how):
    run = tenant.start("tidy", how)
    if how in ("step", "children"):
        tenant.wait("enter")
    if how != "step":
        reach(run, "WAITING")
    return run


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("how", ["sleep", "signal", "step"])
def test_a_started_run_cleans_up_unless_forced(tenant, how, force):
    run = settled(tenant, how)
    cancel(run, force=force)
    assert tenant.did("cleaned") == ([] if force else [run.id])


@pytest.mark.parametrize("force", [False, True])
def test_a_cancel_passes_down_to_children(tenant, force):
    run = settled(tenant, "children")
    tenant.wait("began", 3)
    cancel(run, force=force)
    tenant.wait_count(3, "CANCELLED")
    assert sorted(tenant.did("cleaned")) == ([] if force else [run.id, f"{run.id}.sleep", f"{run.id}.step"])


@pytest.mark.parametrize("force", [False, True])
def test_a_lock_waiter_leaves_the_queue_and_a_holder_frees_the_lock(tenant, force):
    holder = tenant.start("queue", {"key": "k", "gate": tenant.gate()})
    tenant.wait("enter")
    waiter = settled(tenant, "lock")
    cancel(waiter, force=force)
    tenant.wait_tickets(1)
    cancel(holder, force=force)
    tenant.wait_unlocked()
    assert (tenant.did("cleaned"), tenant.did("locked")) == ([] if force else [waiter.id], [])


def test_runs_are_cancelled_on_the_replica_that_reads_the_mail_and_on_the_other(tenant):
    def both_replicas_run_some():
        tenant.wait("enter", len(runs))
        if len({entry["pid"] for entry in tenant.entries("enter")}) == 2:
            return True
        runs.extend(tenant.start("tidy", "step", key=f"key-{len(runs)}-{number}") for number in range(12))

    runs = []
    wait_for(both_replicas_run_some)
    for run in runs:
        run.cancel()
    tenant.wait_count(len(runs), "CANCELLED")
    assert sorted(tenant.did("cleaned")) == ids(runs)


def test_a_held_run_ends_with_no_step_and_takes_no_token(tenant):
    tenant.limit(soft="1/h")
    first, held, last = tenant.start_in_order("plain", 3)
    tenant.wait_count(2, "NOT_STARTED")
    cancel(held)
    tenant.limit(soft="2/h")
    last.result(60)
    first.result(60)
    assert sorted(tenant.did("ran")) == [first.id, last.id]


@pytest.mark.parametrize("paused", [False, True])
def test_a_cancel_may_precede_its_run(tenant, paused):
    tenant.switch("tidy", paused_until=FOREVER * paused)
    tenant.run("early").cancel()
    wait_for(lambda: tenant.database.mail.find_one({"run": f"{tenant.name}/early"}))
    assert failure_of(tenant.start("tidy", "sleep", run_id="early")).code == "CANCELLED"
    assert not tenant.entries()


def test_a_parked_run_and_one_that_starts_later_are_cancelled(tenant):
    parked = tenant.start("misspelt")
    later = tenant.start("tidy", "sleep", at=datetime.now(UTC) + timedelta(days=1))
    for run in (parked, later):
        reach(run, "WAITING")
        cancel(run)
    assert not tenant.entries()


def test_a_second_cancel_spares_the_clean_up_and_force_ends_it(tenant):
    run = tenant.start("queue", {"key": "k", "gate": tenant.gate(), "clean_up_gate": tenant.gate("clean")})
    tenant.wait("enter")
    run.cancel()
    tenant.wait("enter", 2)
    run.cancel()
    read = {"run": f"{tenant.name}/{run.id}", "_id": {"$regex": "/cancel:"}, "letter": None}
    wait_for(lambda: tenant.database.mail.count_documents(read) == 2)
    assert len(tenant.did("exit")) == 1
    cancel(run, force=True)
    tenant.wait_unlocked()


def test_cancelling_a_finished_run_changes_nothing(tenant):
    run = tenant.start("plain")
    run.result(60)
    run.cancel()
    wait_for(lambda: tenant.database.mail.find_one({"run": f"{tenant.name}/{run.id}", "letter": None}))
    assert run.describe().status == "COMPLETED"


def test_an_enqueued_run_is_cancelled_though_nobody_serves_its_lane(fleet):
    fleet.start(APP, "--role", "consumer", **PATIENT)
    with tenants(fleet) as new_tenant:
        tenant = new_tenant()
        run = tenant.start("slow_napper")
        wait_for(lambda: "queued on partition" in (run.describe().waiting_for or ""))
        cancel(run)
        assert not tenant.entries()
