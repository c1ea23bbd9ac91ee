"""An operator's retry of failed runs."""

import asyncio
from collections.abc import Sequence

from headrace.model.errors import Refused
from headrace.model.journal import Ended
from headrace.model.runs import Head, Status
from headrace.store.schema import grouped
from headrace.store.store import Store


async def why_not_retryable(store: Store, head: Head) -> str | None:
    """Give the reason that the run cannot be retried, or None if it can be."""
    # A run that failed at admission has no journal.
    return why_not(head, None) or why_not(head, await store.journal.ending(head.key) if head.epoch else None)


def why_not(head: Head, ending: Ended | None) -> str | None:
    if head.merged_into:
        return f"run {head.merged_into} took its place; retry that"
    if head.status is not Status.FAILED:
        return f"it is {head.status}, and only a FAILED run can be retried"
    if head.expiring:
        return "it has passed its retention and is being removed"
    if head.joins:
        return f"it never reached its {head.joins}; restart it"
    if head.awaited:
        return f"it is an awaited child; retry its parent, {head.parent}"
    return ending.no_retry if ending else None


async def retry_all(store: Store, heads: Sequence[Head]) -> dict[str, str]:
    """Retry those runs that can be, and return the reasons for the others, by key."""
    await store.database.sync_clock()
    reasons = await asyncio.gather(*(why_not_retryable(store, head) for head in heads))
    allowed = [head for head, reason in zip(heads, reasons, strict=True) if reason is None]
    for retries, keys in grouped((head.retries, head.key) for head in allowed).items():
        await store.heads.reopen(keys, retries)
    stored = await store.heads.peek([head.key for head in allowed], ("retries",))
    missed = [
        head for head in allowed if stored.get(head.key, {}).get("retries", 0) == head.retries or head.key not in stored
    ]
    refused = {head.key: reason for head, reason in zip(heads, reasons, strict=True) if reason is not None}
    return refused | {head.key: "it has passed its retention and is being removed" for head in missed}


async def retry(store: Store, head: Head) -> None:
    if reason := (await retry_all(store, [head])).get(head.key):
        raise Refused(f"Run {head.run_id} cannot be retried: {reason}")
