"""Claiming stored runs: the head first, then a claim in the journal that fences the last owner."""

from collections.abc import Sequence

from headrace.engine.capacity import Place
from headrace.fleet.lane import Lane
from headrace.fleet.runs import Runs
from headrace.model.journal import Page
from headrace.model.runs import Head
from headrace.store.journal import draft


async def claim(runs: Runs, lane: Lane, wanted: Sequence[tuple[Head, Place]]) -> None:
    """Begin those that this worker wins, and free the places of the rest."""
    store = runs.base.store
    places: dict[str, Place] = {}
    heads = []
    for head, place in wanted:
        if head.key in runs.arriving:
            lane.free(place)
        else:
            runs.arriving.add(head.key)
            places[head.key] = place
            heads.append(head)
    if not heads:
        return
    keys = list(places)
    heads = await store.heads.claim(heads, await runs.base.lease.renewed())
    warm = {head.key: kept for head in heads if (kept := runs.take_warm(head))}
    pages: dict[str, list[Page]] = {head.key: [] for head in heads}
    seqs = {head.key: warm[head.key].seq if head.key in warm else head.base for head in heads}

    claimed: list[Head] = []
    while heads:
        found = await store.journal.read({head.key: seqs[head.key] for head in heads})
        for key, more in found.items():
            pages[key] += more
            seqs[key] = more[-1].seq + 1 if more else seqs[key]
        heads = [head for head in heads if all(page.epoch < head.epoch for page in found[head.key])]
        outcome = await store.journal.append([draft(head.key, seqs[head.key], head.epoch, ()) for head in heads])
        claimed += [head for i, head in enumerate(heads) if i not in outcome.fenced and i not in outcome.refused]
        # The last owner got one more page in: read it, and try the next place.
        heads = [heads[index] for index in sorted(outcome.fenced)]

    claimed = await store.heads.still_owned(claimed)
    unread = await store.inbox.unread([head.key for head in claimed])
    for head in claimed:
        key = head.key
        if key in warm and any(page.entries for page in pages[key]):
            continue
        runs.begin(lane, places.pop(key), head, unread.get(key), pages[key], seqs[key] + 1, warm.pop(key, None))
    runs.arriving.difference_update(keys)
    for place in places.values():
        lane.free(place)
    for unused in warm.values():
        unused.execution.close()
