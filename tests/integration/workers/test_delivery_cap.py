"""Runs at and past their last delivery. They execute in quarantine, so the replica outlives them all."""

from tests.integration.workers.rig import PATIENCE, failure_of

CAPPED = "MAX_DELIVERIES_EXCEEDED"


def test_attempt_64_runs_in_a_child_process(shared):
    assert shared.deliver("quick", "last", 64, input="7").result(PATIENCE) == 7
    (entry,) = shared.ledger.entries("quick", run="last")
    assert entry["pid"] != shared.replica.pid
    assert shared.ledger.count("opened", pid=entry["pid"]) == 1
    assert not shared.dead_letters(run_id="last")


def test_attempt_65_fails_without_running_and_leaves_a_dead_letter(shared):
    assert failure_of(shared.deliver("quick", "past", 65)).code == CAPPED
    letter = shared.wait_dead_letter(run_id="past")
    assert (letter["error_code"], letter["delivery_attempt"]) == (CAPPED, "65")
    assert shared.ledger.count(run="past") == 0


def test_the_workflow_can_handle_the_step_that_reached_the_cap(shared):
    assert shared.deliver("wary", "wary", 63).result(PATIENCE) == CAPPED
    assert [entry["event"] for entry in shared.ledger.entries(run="wary")] == ["before", "dying", "dying", "handled"]
    assert shared.wait_dead_letter(run_id="wary")["error_code"] == CAPPED
    assert shared.replica.alive


def test_a_step_that_ends_its_process_with_status_0_reaches_the_cap_too(shared):
    assert failure_of(shared.deliver("quitter", "quitter", 63)).code == CAPPED
    assert shared.ledger.count("leaving", run="quitter") == 2


def test_a_step_that_exhausts_memory_ends_only_its_own_process(shared):
    deaths = shared.replica.metric("headrace_quarantine_deaths_total")
    assert failure_of(shared.deliver("hoarder", "greedy", 64, input="600")).code == CAPPED
    assert shared.ledger.count("hoarding", run="greedy") == 1
    assert shared.replica.metric("headrace_quarantine_deaths_total") == deaths + 1
    assert shared.deliver("hoarder", "modest", 64, input="10").result(PATIENCE) == 10


def test_redriving_the_dead_letter_of_a_capped_run_retries_it(shared, module_cli):
    run = shared.deliver("killer", "mendable", 64)
    assert failure_of(run).code == CAPPED
    shared.wait_dead_letter(run_id="mendable")
    shared.ledger.open_gate("mended-mendable")
    (letter,) = [each for each in module_cli("dead-letters", "list", "--json").json() if each["run_id"] == "mendable"]
    module_cli("dead-letters", "redrive", letter["id"])
    assert run.result(PATIENCE) == "survived"
    assert shared.ledger.count("dying", run="mendable") == 1
