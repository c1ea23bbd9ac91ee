"""What the doctor measures, and what it says."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from headrace.model.lag import PartitionLag


class BlockedStep(Struct, frozen=True):
    """An attempt that has not returned, and how long that has been so."""

    step: str
    workspace: str
    run: str
    seconds: int


class Fault(Struct, frozen=True):
    """A lane or chore that has failed, and has not worked since."""

    kind: str
    name: str
    cause: str
    count: int
    seconds: int


class QuarantineLoad(Struct, frozen=True):
    waiting: int = 0
    oldest_seconds: float = 0
    processes: int = 0
    failed_starts: int = 0


class LaneLoad(Struct, frozen=True):
    lane: str
    threads: int
    busy: int
    runs: int
    slots: int
    blocked: int = 0
    longest_blocked: tuple[BlockedStep, ...] = ()
    # `def` steps with no timeout that have been executing for longer than the stall limit.
    overlong: int = 0
    longest_running: tuple[BlockedStep, ...] = ()


class Heartbeat(Struct, frozen=True):
    """One report of a worker process."""

    id: str = field(name="_id")
    # It moves with each beat, so the difference of two is the time between them.
    expires: int
    role: str = ""
    host: str = ""
    pid: int = 0
    cpu_seconds: float = 0.0
    commit_seconds: float = 0.0
    loop_delay_seconds: float = 0.0
    clock_skew_ms: int = 0
    lanes: tuple[LaneLoad, ...] = ()
    # Why its /healthz fails.
    unhealthy: str | None = None
    # What keeps its other requests to MongoDB from being carried out.
    stuck: str | None = None
    faults: tuple[Fault, ...] = ()
    quarantine: QuarantineLoad = QuarantineLoad()
    # The fingerprints of its `encryption.keys`.
    master_keys: tuple[str, ...] = ()
    # How long its event loop has waited for a core.
    cpu_wait_seconds: float = 0.0


class BacklogReading(Struct, frozen=True):
    """The backlog at one moment."""

    seconds: float
    partitions: Sequence[PartitionLag] = ()
    due: Mapping[str, int] = {}
    throttled: int = 0
    # Runs that are held because their workflow is paused or disabled.
    paused: int = 0
    oldest_held_seconds: Mapping[str, float] = {}
    parked: Mapping[str, int] = {}
    # Counting stopped early, so a difference between two readings means nothing.
    capped: bool = False


class Sample(Struct, frozen=True):
    first: BacklogReading
    last: BacklogReading
    # Per live worker, the beats that were seen between the two readings, oldest first.
    workers: Sequence[Sequence[Heartbeat]] = ()


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    remedy: str | None = None


class Drain(Struct, frozen=True):
    queue: str
    backlog: int
    # Net of arrivals; negative while the backlog grows, and None if it was too large to count.
    shrinking_per_second: float | None
    seconds: float | None


class Bottleneck(Struct, frozen=True):
    name: Literal["threads", "cpu", "mongodb", "hot_partition", "throttling", "slots"]
    evidence: str
    setting: str
    remedy: str
    replicas_help: bool


class Report(Struct, frozen=True):
    healthy: bool
    findings: Sequence[Finding]
    backlog: Sequence[Drain] = ()
    # Until the slowest queue is empty; None if one is not shrinking, or nothing could be measured.
    drain_seconds: float | None = None
    bottleneck: Bottleneck | None = None


class LaneProbe(Struct, frozen=True):
    lane: str
    outcome: Literal["handled", "no_worker", "behind", "stuck", "kafka_failed"]
    # None if nothing was sent.
    partition: int | None = None
    # From Kafka's acknowledgement until the commit was seen.
    seconds: float | None = None
    # The unread messages before it when the time was up.
    ahead: int = 0
    cause: str | None = None


class ProbedReport(Report, frozen=True):
    probes: Sequence[LaneProbe] = ()
