"""Saying on their heads what owned runs are at. A run that lets go within a second says it in its unclaim."""

from headrace.fleet.runs.owned import OwnedRuns
from headrace.store.store import Store

LOOK_SECONDS = 1
_SLOW_MS = 1000


async def note_progress(store: Store, runs: OwnedRuns) -> None:
    """Store the slow steps and the new tags of the runs that have been owned for a while."""
    before = store.now() - _SLOW_MS
    lasting = [run for run in runs.active.values() if run.since < before and not run.unclaiming]
    changed = [(run, ongoing) for run in lasting if (ongoing := run.ongoing(before)) and ongoing != run.said_ongoing]
    tagged = [run for run in lasting if run.execution.tags != run.said_tags]
    for run, ongoing in changed:
        run.said_ongoing = ongoing
    for run in tagged:
        run.said_tags = run.execution.tags
    if changed or tagged:
        await store.heads.set_progress(
            [(run.head, ongoing) for run, ongoing in changed], [(run.head, run.said_tags) for run in tagged]
        )
