"""The part of the backlog that is in MongoDB, with held runs told apart by what holds them."""

import time

from headrace.client.connection import Connection
from headrace.client.limits import read_policy
from headrace.doctor.facts import BacklogReading
from headrace.model.controls import workflow_id
from headrace.model.durations import seconds_since
from headrace.model.runs import unscoped
from headrace.model.topics import RUN_LANES
from headrace.store.counts import CAP, RunCounts, first_created
from headrace.store.store import Store

_PARKED_NAMED = 20
_OTHERS = "other workflows"


async def read_stored(connection: Connection) -> BacklogReading:
    store = connection.store
    await store.database.sync_clock()
    # The connection's own RunCounts caches large counts for seconds, which would hide how they change.
    counts, began = RunCounts(store.database), time.monotonic()
    longest = {"throttled": store.held.longest_held(), "paused": store.held.longest_held()}
    paused = 0
    async for queues in store.held.pages():
        stopped = await _stopped(connection, queues)
        await longest["throttled"].add([queue for queue in queues if queue not in stopped])
        if stopped:
            await longest["paused"].add(list(stopped))
            paused += await counts.held_in(list(stopped))
    held = await counts.held()
    due = {lane: await counts.due(lane) for lane in RUN_LANES}
    return BacklogReading(
        began,
        due=due,
        throttled=max(0, held - paused) if longest["throttled"].heads else 0,
        paused=paused,
        oldest_held_seconds={
            reason: seconds_since(first_created(its.heads), store.now()) or 0.0 for reason, its in longest.items()
        },
        parked=await _parked(store, counts),
        capped=CAP in (held, *due.values()),
    )


async def _stopped(connection: Connection, queues: list[str]) -> set[str]:
    """Pick the queues whose workflow is paused or disabled."""
    scopes = {queue: unscoped(queue) for queue in queues}
    ids = {workflow_id(workflow, where) for workspace, workflow in scopes.values() for where in (workspace, None)}
    policy, now = await read_policy(connection, ids), connection.store.now()
    every = {queue: policy.rules(*scope) for queue, scope in scopes.items()}
    return {queue for queue, rules in every.items() if rules.disabled or rules.paused_until > now}


async def _parked(store: Store, counts: RunCounts) -> dict[str, int]:
    """Count parked runs: by workflow for the first few, and then one count for the rest."""
    names = await store.heads.parked_workflows().first(_PARKED_NAMED + 1)
    parked = {workflow: await counts.parked(workflow) for workflow in names[:_PARKED_NAMED]}
    if len(names) > _PARKED_NAMED:
        others = max(0, await counts.parked() - sum(parked.values()))
        parked[_OTHERS] = parked.get(_OTHERS, 0) + others
    return parked
