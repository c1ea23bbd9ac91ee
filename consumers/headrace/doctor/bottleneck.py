"""The time to drain, and what limits it."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean, median

from headrace.doctor.facts import BacklogReading, Bottleneck, Drain, Heartbeat, Sample
from headrace.model import topics
from headrace.model.lag import PartitionLag
from headrace.model.setting_sources import THREAD_SETTINGS
from headrace.model.topics import ROUTER

SLOW_COMMIT_SECONDS = 0.1
THROTTLED = "HELD (throttled)"
_PACED_COMMIT_SECONDS = 0.5
_FULL = 0.85
_HALF = 0.5
# LAG that is younger than this is not a backlog: offsets are committed a moment after the work is taken.
_WAITING_SECONDS = 2
_BUSY_LOOP_SECONDS = 0.025
# A commit takes several turns of the event loop, so a busy loop makes commits look slow by about this many delays.
_TURNS_PER_COMMIT = 10
_HOT_SHARE = 0.8
_HOT_LAG = 50


def drains(sample: Sample) -> list[Drain]:
    """Work out how fast each queue that has a backlog is draining, largest first."""
    before, after = queues_of(sample.first), queues_of(sample.last)
    seconds = sample.last.seconds - sample.first.seconds
    found = []
    for queue, backlog in after.most_common():
        counted = not sample.first.capped or not (queue == THROTTLED or sample.first.due.get(queue))
        rate = (before[queue] - backlog) / seconds if counted else None
        left = round(backlog / rate, 1) if rate and rate > 0 else None
        found.append(Drain(queue, backlog, rate and round(rate, 1), left))
    return found


def drain_seconds(queues: Sequence[Drain]) -> float | None:
    times = [each.seconds for each in queues if each.seconds is not None]
    return max(times, default=0.0) if len(times) == len(queues) else None


def find_bottleneck(sample: Sample) -> Bottleneck | None:
    """Find what limits the largest queue that has a limit. It gives None if the workers have room."""
    for queue, _ in queues_of(sample.last).most_common():
        if found := _throttling(sample.last) if queue == THROTTLED else _lane_limit(sample, queue):
            return found
    return None


def queues_of(reading: BacklogReading) -> Counter[str]:
    queues = Counter({**reading.due, THROTTLED: reading.throttled})
    for each in reading.partitions:
        queues[each.lane] += each.lag
    return +queues


def _lane_limit(sample: Sample, lane: str) -> Bottleneck | None:
    ages = [each.oldest_seconds for each in sample.last.partitions if each.lane == lane and each.lag]
    if not sample.last.due.get(lane) and all(age is not None and age < _WAITING_SECONDS for age in ages):
        return None
    name = topics.label(lane)
    limits = [limit for beats in sample.workers if (limit := _worker_limit(beats, name))]
    if not limits:
        return None
    commonest = Counter(limit.name for limit in limits).most_common(1)[0][0]
    limit = next(limit for limit in limits if limit.name == commonest)
    hot, was_hot = _hot_partition(sample.last, lane), _hot_partition(sample.first, lane)
    if limit.name == "mongodb" or hot is None or was_hot is None or hot.partition != was_hot.partition:
        return limit
    return Bottleneck(
        "hot_partition",
        f"Partition {hot.partition} of {hot.topic} holds {hot.lag:,} messages, most of its LAG. {limit.evidence}",
        "key",
        "Spread the messages' keys, or leave `key=` out so that the run id is used. One worker reads a partition, so"
        f" more replicas or partitions will not help this backlog. {_HOT_RELIEF.get(limit.name, '')}".strip(),
        replicas_help=False,
    )


_HOT_RELIEF = {
    "threads": "Raising `threads` (`router_threads` on the Router lane) will.",
    "slots": "Raising `max_in_flight` will.",
}


def _worker_limit(beats: Sequence[Heartbeat], lane: str) -> Bottleneck | None:
    loads = [load for beat in beats for load in beat.lanes if load.lane == lane]
    if not loads or beats[-1].unhealthy is not None:
        return None
    first, last = beats[0], beats[-1]
    seconds = max(1, last.expires - first.expires) / 1000
    cores = (last.cpu_seconds - first.cpu_seconds) / seconds
    waited = (last.cpu_wait_seconds - first.cpu_wait_seconds) / seconds
    delay = median(beat.loop_delay_seconds for beat in beats)
    commit = median(beat.commit_seconds for beat in beats)
    if cores < _FULL <= cores + waited:
        return Bottleneck(
            "cpu",
            f"A worker gets {cores:.0%} of a core, and waits for one for {waited:.0%} of the time.",
            "replicas",
            "Give it a whole core: raise its CPU limit or request, or move other work off its machine. Or add replicas"
            " (`headrace scale --replicas N`) on other machines.",
            replicas_help=True,
        )
    # Where waits for a core are not known, the event loop of a process that shares one still falls behind.
    if cores >= _FULL or (delay >= _BUSY_LOOP_SECONDS and commit < _TURNS_PER_COMMIT * delay):
        return Bottleneck(
            "cpu",
            f"A worker uses {cores:.0%} of a core, and its event loop is {delay * 1000:.0f} ms behind.",
            "replicas",
            "Add replicas (`headrace scale --replicas N`), or --processes where there are spare cores: a process uses"
            " one core, so more threads will not help. An `async def` step that blocks has the same effect.",
            replicas_help=True,
        )
    # Threads are checked before MongoDB, because they would be idle if MongoDB were the limit. Half busy can be enough:
    # a lane takes only as many runs as its threads can start soon, so with long steps they pause between runs.
    busy = mean(load.busy / load.threads for load in loads)
    if busy >= _FULL or (busy >= _HALF and commit < _PACED_COMMIT_SECONDS):
        setting, variable = THREAD_SETTINGS["router" if lane == ROUTER else "consumer"]
        return Bottleneck(
            "threads",
            f"A worker's {loads[-1].threads} step threads on {lane} are {busy:.0%} busy, with CPU to spare.",
            setting,
            f"Set {setting} ({variable}) to {2 * loads[-1].threads}, or leave it unset and add partitions"
            " (`headrace scale --partitions N`), which threads follow.",
            replicas_help=True,
        )
    if commit >= SLOW_COMMIT_SECONDS:
        return Bottleneck(
            "mongodb",
            f"A worker's commits take {commit * 1000:.0f} ms, while its threads and CPU have room.",
            "mongo.uri",
            "Do not add replicas: they would only load MongoDB further. Give it more CPU or faster disks, move it"
            " nearer to the workers, or shard it.",
            replicas_help=False,
        )
    if mean(load.runs / load.slots for load in loads) >= _FULL:
        return Bottleneck(
            "slots",
            f"A worker's {loads[-1].slots:,} run slots on {lane} are full, while its threads and CPU have room.",
            "max_in_flight",
            f"Set max_in_flight to {2 * loads[-1].slots}, if what the steps call can take it.",
            replicas_help=True,
        )
    return None


def _hot_partition(reading: BacklogReading, lane: str) -> PartitionLag | None:
    partitions = [each for each in reading.partitions if each.lane == lane]
    if len(partitions) < 2:
        return None
    deepest = max(partitions, key=lambda each: each.lag)
    hot = deepest.lag >= max(_HOT_LAG, _HOT_SHARE * sum(each.lag for each in partitions))
    return deepest if hot and deepest.owner else None


def _throttling(reading: BacklogReading) -> Bottleneck:
    return Bottleneck(
        "throttling",
        f"{reading.throttled:,} runs are held by a rate limit.",
        "throttle.soft",
        "Raise the workspace's soft limit (`headrace limits`), throttle.soft, or the workflow's `rate=`."
        " Limits are shared by all replicas, so more of them will not help.",
        replicas_help=False,
    )
