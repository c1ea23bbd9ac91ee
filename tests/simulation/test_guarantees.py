"""The guarantees under seeded faults, and proof that their checkers can fail."""

import os
import re
import subprocess
import sys

import pytest

from headrace.store import journal
from tests.simulation import sabotages
from tests.simulation.faults import Faults
from tests.simulation.situations import BY_NAME, SITUATIONS, awkward_code, steps
from tests.simulation.violations import Violation
from tests.simulation.world import simulate
from tests.support.processes import ROOT

# Python's own complaints about the awkward workflows.
pytestmark = [
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore:Exception ignored.*(_async_generator|Interpreter)"),
]


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_seeds(first):
    faults = sum(sum(simulate(seed).counts.values()) for seed in range(first, first + 50))
    assert faults > 50


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)], ids=str)
def test_awkward_code(seeds):
    worlds = (simulate(seed, situations=[awkward_code]) for seed in seeds)
    endings = {head["status"] for world in worlds for head in world.server.find("runs", {"workflow": "awkward"})}
    assert endings == {"COMPLETED", "FAILED", "CANCELLED"}


def test_a_seed_replays_exactly_in_another_process():
    def fingerprint(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "7"]
        variables = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=ROOT, env=variables, text=True).split()[-1]

    assert fingerprint("1") == fingerprint("2") == simulate(7).fingerprint != simulate(8).fingerprint


def crash_at_every_write(situation):
    writes = simulate(1, situations=[situation], faults=Faults()).writes
    worlds = [
        simulate(1, situations=[situation], faults=Faults(crash_at=(write, side)))
        for write in range(1, writes + 1)
        for side in ("before", "after")
    ]
    assert all(world.lost_owners for world in worlds)


def test_a_crash_before_and_after_every_write_of_steps():
    crash_at_every_write(steps)


@pytest.mark.slow
@pytest.mark.parametrize("situation", SITUATIONS, ids=lambda each: each.__name__)
def test_a_crash_before_and_after_every_write(situation):
    crash_at_every_write(situation)


@pytest.mark.slow
def test_a_crash_between_any_two_pages_of_a_forks_copy(monkeypatch):
    monkeypatch.setattr(journal, "_PAGE_BYTES", 500)
    heads = simulate(1, situations=[BY_NAME["forks"]], faults=Faults()).server.find("runs", {})
    assert max(head.get("copy_pages", 0) for head in heads) > 2
    crash_at_every_write(BY_NAME["forks"])


CRASHES = {"crash": 0.1, "deaths": 3}


@pytest.mark.parametrize(
    ("sabotage", "situations", "faults", "complaint"),
    [
        ("without_the_fence", "steps steps", {"freeze": 0.1, "deaths": 1}, "recorded once"),
        ("without_the_mail_count", "signals children", {"slow": 0.1}, "never stuck"),
        ("without_the_outbox", "children retries", {"crash": 0.05, "deaths": 3}, "never stuck"),
        ("with_offsets_committed_first", "steps entities", {}, "nothing lost"),
        ("with_a_lenient_cap", "poison", {}, "bounded"),
        ("without_shares", "floods", {}, "fair"),
        ("with_waiting_in_memory", "idlers", {}, "idle is free"),
        ("with_mail_that_makes_nothing_due", "children", {}, "never stuck: nothing will move it"),
        ("with_timers_forgotten", "idlers", {}, "never stuck: nothing will move it"),
        ("with_bystanders_charged", "children idlers", CRASHES, "bounded: charged without cause"),
        ("with_clean_ups_started_at_once", "compensation", {}, "in order: compensated too soon"),
        ("with_children_left_running", "compensation", {}, "in order: work began after its compensation"),
        ("with_compensation_oldest_first", "compensation", {}, "in order: not undone latest first"),
        ("with_locks_freed_over_blocked_threads", "blocked_threads", {}, "in order: a lock had two holders"),
        ("with_retries_beside_blocked_threads", "blocked_threads", {}, "in order: two attempts at once"),
        ("without_deadlines", "deadlines", {}, "never stuck: no progress"),
        ("with_early_deadlines", "deadlines", {}, "in order: stopped before its deadline"),
        ("with_losers_keeping_their_signals", "contested_signals", {}, "nothing lost: .*a signal vanished"),
        ("with_read_signals_refused_too", "contested_signals", {}, "recorded once: a signal was both"),
        ("with_the_newest_set_aside_first", "signals_set_aside", {}, "in order: a signal overtook"),
        ("with_memory_never_given_back", "large_payloads", {}, "idle is free: .*bytes"),
        ("with_weight_never_shed", "large_payloads", {}, "idle is free: .*weight"),
        ("with_rows_passed_over", "row_triggers", {}, "nothing lost: Record"),
        ("with_records_passed_over", "topic_triggers", {}, "nothing lost: Record"),
        ("with_a_new_id_for_each_delivery", "row_triggers", {"repeat": 0.5}, "recorded once: runs and events differ"),
        ("with_a_new_id_for_each_delivery", "topic_triggers", CRASHES, "recorded once: runs and events differ"),
        ("without_catching_up", "schedules", {}, "nothing lost: .*an event started no run"),
        ("with_ticks_ahead_of_time", "schedules", {}, "in order: it ran before its tick"),
        ("with_journals_left_behind", "retention", {}, "idle is free: part of a removed run remains"),
        ("with_a_short_retention", "retention", {}, "nothing lost: removed too soon"),
        ("with_exceptions_trusted", "awkward_code", {}, "contained: a process failed"),
        ("with_one_context_for_all_runs", "awkward_code", {}, "contained: saw another's context variable"),
        ("with_replays_that_do_not_fit", "awkward_code", {}, "contained: .*it waits for no reason"),
        ("with_a_claim_that_is_not_in_the_table", "children", {}, "as declared: no transition describes"),
        ("with_handed_results_trusted", "naps", {"crash": 0.05, "slow": 0.2, "deaths": 3}, "never stuck"),
        ("with_stored_children_begun_again", "naps", CRASHES, "recorded once"),
        ("with_lost_claims_taken_for_rings", "signals naps", {}, "never stuck"),
        ("with_stays_never_counted_off", "naps", {}, "idle is free: .*stays"),
        ("without_refunds", "killed_in_a_nap", {}, "bounded: charged for a wait"),
        ("with_free_locks_left_unseen", "free_locks", {}, "never stuck"),
        ("with_free_holders_overlooked", "free_locks", {}, "recorded once: a lock was held too often"),
        ("with_every_lock_taken_for_free", "long_queue", {}, "recorded once: a lock was held too often"),
        ("with_waiters_passing_locks_on", "long_queue", {}, "recorded once: a lock was held too often"),
        ("with_letters_noticed_and_not_read", "busy_entity", {}, "nothing lost"),
        (
            "with_former_owners_told_of_letters",
            "busy_entity busy_entity signals",
            {"freeze": 0.05, "deaths": 4},
            "nothing lost|never stuck",
        ),
        ("with_early_reads_trusted", "last_signal", {"slow": 0.3}, "never stuck"),
        ("with_failures_unreported", "failure_reports", {}, "nothing lost: a failure was not reported"),
        ("with_copied_effects_carried_out", "forks", {}, "recorded once: an effect"),
        ("without_tombstones", "deletions", {}, "erased|recorded once"),
        ("with_erasures_forgotten_on_reopening", "erasures", {}, "erased: it came back|recorded once"),
        ("with_leased_tokens_uncounted", "leased_tokens", {}, "fair: overspent"),
        ("with_leases_never_recalled", "leased_tokens", {}, "fair: refused while tokens lay unused"),
        ("without_resets", "streams", {}, "recorded once: a reader has other chunks"),
        ("with_closes_that_count_at_once", "streams", {}, "recorded once: a reader has other chunks"),
        ("with_stale_owners_chunks_kept", "streams", {"freeze": 0.06, "deaths": 4}, "recorded once: a reader has"),
        ("with_checkpoints_not_waited_for", "streams", CRASHES, "nothing lost: a checkpoint was forgotten"),
        ("with_results_ahead_of_their_chunks", "streams", CRASHES | {"slow": 0.5}, "recorded once: a reader has"),
        ("with_crashes_uncounted", "streams", CRASHES, "recorded once: a start was not counted"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("with") else "",
)
def test_a_checker_goes_red(monkeypatch, sabotage, situations, faults, complaint):
    def violated(seed):
        try:
            simulate(seed, situations=[BY_NAME[name] for name in situations.split()], faults=Faults(**faults))
        except Violation as violation:
            return str(violation)
        return ""

    with monkeypatch.context() as patches:
        getattr(sabotages, sabotage)(patches)
        seed = next((seed for seed in range(100) if re.match(complaint, violated(seed), re.DOTALL)), None)
    assert seed is not None
    assert not violated(seed)
