"""The conditions under which this process executes users' code."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.fleet.runs.blockers import Blockers
from headrace.fleet.runs.flow_time import FlowTime
from headrace.fleet.runs.limits.limiter import Limiter
from headrace.fleet.runs.output.commits import LogCommits
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.tasks import Tasks
from headrace.sdk.hooks import Hook


@dataclass(frozen=True, slots=True)
class Environment:
    """One for all the runs and step attempts of a process, which are too many to be given each part."""

    tasks: Tasks
    metrics: Metrics
    lease: Lease
    blockers: Blockers
    now: Callable[[], int]
    monotonic: Callable[[], float]
    # What the app's lifespan has yielded.
    resources: Callable[[], object]
    # In quarantine, one step of a run executes at a time.
    quarantined: bool
    # Whether a run may stay in memory through a short wait.
    stays: bool
    hooks: Sequence[Hook]
    output: LogCommits
    limiter: Limiter
    # What carries out each of the steps that flows have built in.
    flow_actions: Mapping[str, Callable[..., Awaitable[Any]]]
    flow_time: FlowTime
