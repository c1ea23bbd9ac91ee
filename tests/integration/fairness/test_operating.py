"""The operator's commands, as they act on a running worker."""

import pytest

import headrace
from tests.integration.fairness.tenant import failure_of, finish, ids, reach

FREE = {"key": "k"}


def test_limits_change_with_no_restart_and_a_malformed_rate_changes_nothing(tenant):
    tenant.cli("limits", "set", tenant.name, "--soft", "2/h")
    runs = tenant.start_many("plain", 5)
    tenant.wait_count(3, "NOT_STARTED")
    refused = tenant.cli("limits", "set", tenant.name, "--soft", "lots", check=False)
    assert refused.returncode and "100/min" in refused.stderr
    shown = tenant.cli("limits", "show", tenant.name, "--json").json()
    assert (shown["soft"], shown["soft_left"], shown["held"]) == ("2/h", 0, 3)
    tenant.cli("limits", "reset", tenant.name)
    finish(runs)
    assert sorted(tenant.did("ran")) == ids(runs)


def test_a_flood_is_paused_seen_purged_and_resumed(tenant, new_tenant):
    here = ("--workspace", tenant.name)
    refused = tenant.cli("workflows", "pause", "plain", *here, "--for", "a while", check=False)
    assert refused.returncode and "5min" in refused.stderr
    tenant.cli("workflows", "pause", "plain", *here)
    flood = tenant.start_many("plain", 600)
    tenant.wait_count(600, "NOT_STARTED")
    new_tenant().start("plain").result(60)
    (row,) = [each for each in tenant.cli("workflows", "list", *here, "--json").json() if each["workflow"] == "plain"]
    assert (row["held"], row["added"], row["finished"]) == (600, 600, 0)
    tenant.cli("workflows", "purge", "plain", *here, "--dry-run")
    assert tenant.count("NOT_STARTED") == 600
    tenant.cli("workflows", "purge", "plain", *here, "--yes")
    assert failure_of(flood[0]).code == "CANCELLED"
    kept = tenant.start("plain")
    reach(kept, "NOT_STARTED")
    tenant.cli("workflows", "resume", "plain", *here)
    kept.result(60)
    assert (tenant.did("ran"), tenant.count("CANCELLED")) == ([kept.id], 600)


def test_runs_that_are_retried_together_pass_their_lock_singly(tenant):
    runs = tenant.start_many("queue", 12, {"key": "k", "needs": tenant.gate()})
    tenant.wait_count(12, "FAILED")
    tenant.open()
    tenant.cli("runs", "retry", "--workspace", tenant.name, "--workflow", "queue", "--yes")
    finish(runs)
    assert (sorted(tenant.did("exit")), tenant.most_at_once()) == (ids(runs), 1)


def test_an_outside_lock_and_workflows_exclude_each_other(tenant):
    locks, here = tenant.client.locks, {"workspace": tenant.name}
    hold = locks.set("k", "started", **here)
    assert failure_of(tenant.start("reject", FREE)).code == "ALREADY_EXECUTING"
    waiter = tenant.start("replace", {"key": "k", "gate": tenant.gate()})
    reach(waiter, "WAITING")
    assert locks.set("k", "working", token=hold.token, **here).token == hold.token
    assert (locks.get("k", **here).value, tenant.did("enter")) == ("working", [])
    assert locks.unset("k", token=hold.token, **here)
    tenant.wait("enter", run=waiter.id)
    assert locks.get("k", **here).token > hold.token
    for token in (None, hold.token):
        with pytest.raises(headrace.Refused):
            locks.set("k", token=token, **here)
    tenant.open()
    waiter.result(60)
    tenant.wait_unlocked()


def test_an_outside_lock_lapses_and_its_waiter_runs_with_no_other_traffic(tenant):
    hold = tenant.client.locks.set("k", ttl=1.5, workspace=tenant.name)
    tenant.start("queue", FREE).result(60)
    assert tenant.entries("enter")[0]["time"] > hold.until.timestamp() - 0.1
    tenant.wait_unlocked()
