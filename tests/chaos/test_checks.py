"""Each checker passes a sound history, and goes red when that history is spoiled in its way."""

import json

import pytest
from msgspec import Raw
from msgspec.structs import replace

from headrace.model.journal import Done, Ended
from headrace.model.runs import Status
from tests.chaos import checks, schedule, soak
from tests.chaos.evidence import Evidence, Recorded, Start
from tests.chaos.load import Planned, heads_of, planned

A, B, HOG = "w/a", "w/b", "w/hog"


def sound():
    """Two runs that take one lock in turn, and a hog that ends at the cap."""
    runs = [Planned("w", "a", "locked", "k"), Planned("w", "b", "locked", "k"), Planned("w", "hog", "hog")]
    heads = {key: {"status": "COMPLETED"} for key in (A, B)}
    heads[HOG] = {"status": "FAILED", "error": {"code": "MAX_DELIVERIES_EXCEEDED"}}
    starts, journal = [], {A: [], B: []}
    for key in (A, B):
        after = None
        for step in checks.STEPS["locked"]:
            token = f"{key}:{step}"
            starts.append(Start(step, key, token, after, token, "worker", 1, 1, 1, 1, len(starts)))
            journal[key].append(Recorded(1, Done(f"{step}#0", 0, Raw(json.dumps(token).encode()))))
            after = token
        journal[key].append(Recorded(1, Ended(Status.COMPLETED, 0, Raw(json.dumps([after]).encode()))))
    starts.append(Start("devour", HOG, "t", None, "k", "cell", 1, 1, 1, 2, 9))
    return Evidence(runs, heads, journal, starts, dead_letters=[HOG], recovered={"cell"}, max_attempts=3)


def start_again(evidence, **changes):
    evidence.starts.append(replace(evidence.starts[2], token="again", time=20, **changes))


SPOILERS = [
    (checks.nothing_lost, lambda e: e.heads.pop(A)),
    (checks.nothing_lost, lambda e: e.heads[A].update(status="FAILED")),
    (checks.nothing_lost, lambda e: setattr(e.journal[A][-1].entry, "result", Raw(b"[]"))),
    (checks.never_stuck, lambda e: e.heads[A].update(status="WAITING")),
    (checks.never_stuck, lambda e: e.tickets.append({"lock": "w/k", "run_id": "a"})),
    (checks.recorded_once, lambda e: e.journal[A].append(e.journal[A][0])),
    (checks.recorded_once, lambda e: start_again(e, after="unrecorded")),
    (checks.recorded_once, lambda e: start_again(e, key="another")),
    (checks.recorded_step_never_starts_again, lambda e: start_again(e, epoch=3)),
    (checks.no_lock_held_twice, lambda e: setattr(e.starts[3], "time", 1.5)),
    (checks.no_attempt_spent_on_an_outage, lambda e: e.recovered.add("worker")),
    (checks.no_attempt_spent_on_an_outage, lambda e: alter(e.starts[2], epoch=3, delivery=2)),
    (checks.no_attempt_spent_on_an_outage, lambda e: alter(e.starts[2], attempt=2)),
    (checks.hog_ends_at_the_cap_and_its_neighbours_finish, lambda e: e.starts.extend(e.starts[-1:] * 3)),
    (checks.hog_ends_at_the_cap_and_its_neighbours_finish, lambda e: e.dead_letters.append(A)),
    (checks.hog_ends_at_the_cap_and_its_neighbours_finish, lambda e: setattr(e, "killed_by_memory", 3)),
    (checks.no_replica_exits_unasked, lambda e: e.exit_codes.append(1)),
]


def alter(start, **values):
    for name, value in values.items():
        setattr(start, name, value)


def test_a_sound_history_passes_even_when_a_frozen_owner_wakes_in_a_step():
    evidence = sound()
    start_again(evidence, epoch=0, owner="frozen")
    evidence.harmed.add("frozen")
    assert not any(checks.judge(evidence).values())


@pytest.mark.parametrize(("checker", "spoil"), SPOILERS)
def test_a_spoiled_history_fails(checker, spoil):
    evidence = sound()
    spoil(evidence)
    assert list(checker(evidence))


@pytest.mark.parametrize("faults", [schedule.EVERY_KIND, 100])
def test_a_schedule_has_its_count_and_every_kind(faults):
    names = [fault for stage in schedule.plan(faults, seed=1) for track in stage for fault in track]
    assert (len(names), len(set(names))) == (faults, schedule.EVERY_KIND)


def test_children_are_counted():
    assert heads_of(1234) == sum(1 + len(planned(number).children) for number in range(1234))


@pytest.mark.parametrize("leaking", soak.ALLOWED_GROWTH)
def test_the_soak_sees_a_leak_but_not_a_warm_up(leaking):
    flat = [dict.fromkeys(soak.ALLOWED_GROWTH, min(number, 50)) for number in range(240)]
    assert not soak.problems_of(flat)
    leaky = [{**each, leaking: each[leaking] + number / 10} for number, each in enumerate(flat)]
    assert [problem.split()[0] for problem in soak.problems_of(leaky)] == [leaking]
