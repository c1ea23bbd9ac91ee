"""One checker per guarantee. Each yields the run or worker at fault, and what is wrong with it."""

import json
import signal
from collections import defaultdict
from itertools import pairwise

from headrace.model.errors import Code
from headrace.model.journal import Done, Ended
from headrace.model.runs import OPEN

STEPS = {"slow": ("first", "linger", "last"), "locked": ("first", "hold", "last")}
_USUAL_STEPS = ("first", "last")


def nothing_lost(evidence):
    """Every acknowledged start completed, with its own last step's result, its children's and its signals."""
    for run in evidence.runs:
        head = evidence.heads.get(run.key)
        if head is None:
            yield run.key, "Kafka acknowledged its start, but it was never stored"
        elif run.workflow == "hog" or head["status"] in OPEN:
            continue
        elif head["status"] != "COMPLETED":
            yield run.key, f"it ended {head['status']}: {head.get('error')}"
        else:
            others = [1, 2] if run.workflow == "signalled" else [_result(evidence, each.key) for each in run.children]
            wanted = [*(token for _, token in _recordings(evidence, run.key, "last")), *others]
            if (result := _result(evidence, run.key)) != wanted:
                yield run.key, f"its result is {result}, not {wanted}"


def never_stuck(evidence):
    for key, head in evidence.heads.items():
        if head["status"] in OPEN or "owner" in head or "due" in head:
            where = {name: head[name] for name in ("owner", "due", "sent", "waiting_for", "hold") if name in head}
            yield key, f"it is still {head['status']} {where}"
    for ticket in evidence.tickets:
        yield f"{ticket['lock'].partition('/')[0]}/{ticket['run_id']}", f"it has not left the lock {ticket['lock']}"


def recorded_once(evidence):
    """Each step has one result, which a real start gave, and nothing ever went on from another."""
    for key in evidence.heads.keys() - {run.key for run in evidence.runs}:
        yield key, "nobody started it"
    for run in _completed(evidence):
        previous = None
        for step in STEPS.get(run.workflow, _USUAL_STEPS):
            starts = evidence.steps[run.key].get(step, [])
            tokens = [token for _, token in _recordings(evidence, run.key, step)]
            if len(tokens) != 1:
                yield run.key, f"{step} is recorded {len(tokens)} times"
                break
            if tokens[0] not in {start.token for start in starts}:
                yield run.key, f"no start of {step} gave its recorded result"
            if any(start.after != previous for start in starts):
                yield run.key, f"{step} was given a result that is not the recorded one"
            if len({start.key for start in starts}) > 1:
                yield run.key, f"{step} had more than one idempotency key"
            previous = tokens[0]


def recorded_step_never_starts_again(evidence):
    """A frozen owner may wake inside a step that it had begun; nobody else may start one that is recorded."""
    for key, steps in evidence.steps.items():
        for step, starts in steps.items():
            for epoch, token in _recordings(evidence, key, step) if len(starts) > 1 else ():
                position = next((n for n, start in enumerate(starts) if start.token == token), len(starts))
                for start in starts[position + 1 :]:
                    if start.epoch >= epoch or start.owner not in evidence.harmed:
                        yield key, f"{step} started in epoch {start.epoch} after its recorded start in epoch {epoch}"


def no_lock_held_twice(evidence):
    """A run holds its lock at least from the first start of its first step to the recorded start of its last."""
    spans = defaultdict(list)
    for run in _completed(evidence):
        if run.workflow == "locked":
            steps, recorded = evidence.steps[run.key], {token for _, token in _recordings(evidence, run.key, "last")}
            ends = [start.time for start in steps.get("last", ()) if start.token in recorded]
            if ends and "first" in steps:
                spans[run.workspace, run.input].append((min(each.time for each in steps["first"]), ends[0], run.key))
    for held in spans.values():
        for (_, left, earlier), (entered, _, later) in pairwise(sorted(held)):
            if entered < left:
                yield later, f"it entered {left - entered:.3f} s before {earlier} had left"


def no_attempt_spent_on_an_outage(evidence):
    """Only the runs of a process that was killed or frozen are charged.

    Only those, and the runs of a drain that ran out of time, have a step start again.
    """
    excused = evidence.harmed | {start.owner for start in evidence.starts if start.step == "devour"}
    for owner in sorted(evidence.recovered - excused):
        yield owner, "this worker was neither killed nor frozen, but its runs were charged"
    for key, steps in evidence.steps.items():
        starts = sorted((start for each in steps.values() for start in each), key=lambda start: start.epoch)
        if any(start.attempt > 1 for start in starts):
            yield key, "a step spent one of its own attempts"
        for earlier, later in pairwise(starts):
            if earlier.owner in excused:
                continue
            # One release and one claim lie between them, so no third owner can have died.
            if later.epoch <= earlier.epoch + 2 and later.delivery > earlier.delivery:
                yield key, f"it was charged an attempt when {earlier.owner} let go"
            elif later.step == earlier.step and earlier.owner not in evidence.cut_short:
                yield key, f"{earlier.step} ran again though {earlier.owner} was unharmed"


def hog_ends_at_the_cap_and_its_neighbours_finish(evidence):
    hogs = {run.key for run in evidence.runs if run.workflow == "hog"}
    for key in sorted(hogs):
        code = evidence.heads.get(key, {}).get("error", {}).get("code")
        if code != Code.MAX_DELIVERIES_EXCEEDED:
            yield key, f"it ended with {code}"
        if not 1 <= (count := len(evidence.steps[key].get("devour", ()))) <= evidence.max_attempts:
            yield key, f"its step started {count} times under a cap of {evidence.max_attempts}"
        if key not in evidence.dead_letters:
            yield key, "it left no dead letter"
    for key in sorted(set(evidence.dead_letters) - hogs):
        yield key, "it has a dead letter"
    if evidence.killed_by_memory > 2 * len(hogs):
        yield "fleet", f"{len(hogs)} hogs killed {evidence.killed_by_memory} replicas"


def no_replica_exits_unasked(evidence):
    for code in evidence.exit_codes:
        if code not in (0, -signal.SIGKILL):
            yield "fleet", f"a replica exited with {code}"


CHECKERS = (
    nothing_lost,
    never_stuck,
    recorded_once,
    recorded_step_never_starts_again,
    no_lock_held_twice,
    no_attempt_spent_on_an_outage,
    hog_ends_at_the_cap_and_its_neighbours_finish,
    no_replica_exits_unasked,
)


def judge(evidence):
    return {checker.__name__: list(checker(evidence)) for checker in CHECKERS}


def _completed(evidence):
    return (run for run in evidence.runs if evidence.heads.get(run.key, {}).get("status") == "COMPLETED")


def _recordings(evidence, key, step):
    return [
        (epoch, json.loads(bytes(entry.result)))
        for epoch, entry in evidence.journal.get(key, ())
        if isinstance(entry, Done) and entry.call.partition("#")[0] == step
    ]


def _result(evidence, key):
    endings = [entry for _, entry in evidence.journal.get(key, ()) if isinstance(entry, Ended)]
    return json.loads(bytes(endings[0].result)) if len(endings) == 1 else f"{len(endings)} endings"
