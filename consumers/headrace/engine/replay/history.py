"""Reading a journal: which of its entries still count."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.model.call_keys import CallKey
from headrace.model.journal import (
    AttemptFailed,
    Capped,
    Ended,
    Entry,
    Failed,
    Forked,
    HookAddress,
    Received,
    Retried,
    RetryChild,
    Saved,
    StartChild,
    Started,
)

# What a retry voids besides the failure itself.
_ENDINGS = (Ended, Capped, Started)
_FAILURES = (Failed, AttemptFailed, HookAddress)


class History(NamedTuple):
    entries: list[Entry]
    # What must be journaled first, for an operator's retry that the journal does not know of yet.
    owed: list[Entry]
    # The dedupe ids of the messages that the journal has from this run's own inbox.
    received: set[str]


def read_history(journal: Sequence[Entry], retries: int, now: int) -> History:
    received: set[str] = set()
    for entry in journal:
        if type(entry) is Received:
            received.add(entry.letter.dedupe_id)
        elif type(entry) is Forked:
            received.clear()
    entries = without_voided(journal)
    known = (
        each.count if isinstance(each, Retried) else each.retries
        for each in entries
        if isinstance(each, Retried | Saved)
    )
    owed: list[Entry] = []
    if retries > max(known, default=0):
        culprit = next((entry.culprit for entry in entries if isinstance(entry, Ended)), None)
        owed.append(Retried(retries, now, culprit))
        entries = without_voided([*journal, *owed])
    if retries and (child := _child_to_retry(journal, entries, retries)):
        owed.append(child)
        entries.append(child)
    return History(entries, owed, received)


def _child_to_retry(journal: Sequence[Entry], entries: Sequence[Entry], retries: int) -> RetryChild | None:
    """If the latest retry voided a child's failure, that child is retried too, once."""
    call = next((each.call for each in entries if isinstance(each, Retried) and each.count == retries), None)
    name = f"retry{retries}:{call}"
    if any(isinstance(each, RetryChild) and each.call == name for each in entries):
        return None
    start = next((each for each in entries if isinstance(each, StartChild) and each.call == call), None)
    failed = next((each for each in reversed(journal) if isinstance(each, Failed) and each.call == call), None)
    if start is None or failed is None or failed.child_retries is None:
        return None
    return RetryChild(name, start.run_id, failed.child_retries)


def without_voided(entries: Sequence[Entry]) -> list[Entry]:
    """The entries from the last save on, less what operators' retries have voided."""
    start = max((index for index, entry in enumerate(entries) if isinstance(entry, Saved)), default=0)
    kept: list[Entry] = []
    voided: set[CallKey | None] = set()
    retried = False
    for entry in reversed(entries[start:]):
        if isinstance(entry, Retried):
            retried = True
            voided.add(entry.call)
        elif entry.call in voided if isinstance(entry, _FAILURES) else retried and type(entry) in _ENDINGS:
            continue
        kept.append(entry)
    return kept[::-1]
