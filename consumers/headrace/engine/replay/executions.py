"""Counting the starts of a step that are not attempts: those that a crash, a drain or an operator's retry followed."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from headrace.engine.replay.generation import Generation
from headrace.engine.replay.recorded import StepCall
from headrace.model.call_keys import EXECUTIONS, CallKey
from headrace.model.journal import AttemptFailed, Entry, Fact, Failed, Forked, Page, Saved
from headrace.model.runs import Head


def count_unfinished(call: StepCall, count: int, now: int) -> Fact:
    """Count starts that had no outcome. The fact that is returned must be journaled."""
    summary = call.generation.summary
    fact = Fact(CallKey(f"{EXECUTIONS}{call.key}"), summary.unfinished.get(call.key, 0) + count, now)
    summary.observe(fact)
    return fact


def crashes_since_entries(head: Head, pages: Sequence[Page], now: int) -> Sequence[int]:
    """For a head that has just been claimed: when each death of an owner since the last entry was noticed."""
    if head.epoch == 1:
        return ()
    claims = takewhile(lambda page: not page.entries, reversed(pages))
    is_orphan = head.attempt > 1 and head.left != head.epoch - 1
    return [page.crash.noticed for page in claims if page.crash] + [now] * is_orphan


def count_crashes(generation: Generation, crashes: Sequence[int], now: int) -> list[Entry]:
    """Count a start for each step that may have been executing at each crash since the journal's last entry.

    Until there is another entry, the next owner counts the same again. So these facts need no write of their own.
    """
    steps = [call for call in generation.open.values() if isinstance(call, StepCall)]
    counts = ((call, sum(call.not_before <= noticed for noticed in crashes)) for call in steps)
    return [count_unfinished(call, count, now) for call, count in counts if count]


def voided_attempts(journal: Sequence[Entry], history: Sequence[Entry]) -> dict[CallKey, int]:
    """How many attempts of each call operators' retries have voided."""
    return _failures(journal) - _failures(history)


def _failures(entries: Sequence[Entry]) -> Counter[CallKey]:
    counts: Counter[CallKey] = Counter()
    for entry in entries:
        if isinstance(entry, Saved | Forked):
            counts.clear()
        elif isinstance(entry, AttemptFailed | Failed) and entry.started:
            counts[entry.call] += 1
    return counts
