"""What a workspace's limits and a workflow's switches will do to many starts."""

import asyncio
import math

from headrace.client.connection import Connection
from headrace.client.limits import LimitOperations, read_policy
from headrace.model.controls import Control, limits_id, workflow_id
from headrace.model.durations import Rate
from headrace.model.topics import START_LANES
from headrace.operations.bulk_start import BulkStart


async def estimate(connection: Connection, bulk: BulkStart, count: int | None) -> list[str]:
    """Sentences for the person who sends them. `count` is None for a pipe."""
    workspace, workflow, store = bulk.workspace, bulk.workflow, connection.store
    ids = [limits_id(workspace), workflow_id(workflow), workflow_id(workflow, workspace)]
    policy, limits = await asyncio.gather(read_policy(connection, ids), LimitOperations(connection).show(workspace))
    rules, declared = policy.rules(workspace, workflow), policy.controls.get(workflow_id(workflow)) or Control("")
    if rules.disabled:
        return ["The workflow is disabled, so these runs will be recorded as cancelled."]
    notes = []
    if declared.version is None and not await store.flows.has(workflow, workspace):
        notes.append(f"No worker has had a workflow named {workflow} yet.")
    if rules.paused_until > store.now():
        notes.append("The workflow is paused, so its runs are held until it is resumed.")
    if declared.merges:
        notes.append("The workflow has a debounce or batch, which adds its own wait. Limits count runs, not starts.")
    named = {rules.soft: "The workspace's soft limit", rules.own: "The workflow's own rate"}
    meters = [meter for meter in named if meter and bulk.lane != START_LANES["button"]]
    if not meters:
        notes.append("No rate limit holds these runs back.")
    elif count is None:
        notes += [f"{named[meter]} lets runs begin at {meter.rate}." for meter in meters]
    else:
        left = (await store.meters.look(meters)).left
        ahead = {meter: limits.held if meter == rules.soft else 0 for meter in meters}
        waits = {meter: _seconds(count + ahead[meter] - left[meter], meter.rate) for meter in meters}
        slowest = max(meters, key=waits.__getitem__)
        span = f"within about {_span(waits[slowest])}" if waits[slowest] else "at once"
        beside = f", with the {ahead[slowest]:,} held already," if ahead[slowest] else ""
        sooner = " That is if no starts are merged; fewer runs take less." if declared.merges and waits[slowest] else ""
        notes.append(f"{named[slowest]} of {slowest.rate} lets {count:,} new runs{beside} begin {span}.{sooner}")
    if bulk.lane != START_LANES["batch"] and limits.hard_left is not None and (count or 0) > limits.hard_left:
        notes.append(
            f"The hard limit of {limits.hard} has room for {limits.hard_left:,} more runs, and fails any others. "
            "It does not apply with --lane batch."
        )
    return notes


def _seconds(runs: int, rate: Rate) -> float:
    return max(0, runs) * rate.period_seconds / rate.count


def _span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{math.ceil(seconds)} s"
