"""What is wrong with the groups, the backlog and the workers."""

from collections.abc import Iterator, Mapping, Sequence

from headrace.doctor.bottleneck import SLOW_COMMIT_SECONDS
from headrace.doctor.facts import BacklogReading, Finding, Heartbeat
from headrace.model import topics
from headrace.model.lag import SHARED_REMEDY, GroupMember, strangers
from headrace.model.settings import Settings

_SKEW_MS = 2000
_DAY_SECONDS = 86_400
_NEAR_RETENTION_SECONDS = (topics.RETENTION_DAYS - 2) * _DAY_SECONDS
_ROLES = {topic.name: topic.role for topic in topics.TOPICS}


def judge_groups(members: Mapping[str, Sequence[GroupMember]], reading: BacklogReading) -> Iterator[Finding]:
    counts = {lane: sum(each.lane == lane for each in reading.partitions) for lane in members}
    waiting = {each.lane for each in reading.partitions if each.lag}
    # Lanes for triggers matter only to an app that has some, which their LAG reveals.
    needed = [lane for lane in members if lane in waiting or lane in (*topics.RUN_LANES, topics.CONTROL)]
    empty = [lane for lane in needed if counts[lane] and not members[lane]]
    for role in ("consumer", "router"):
        if lanes := [lane for lane in empty if _ROLES.get(lane, "consumer") == role]:
            remedy = f"Start `headrace worker APP --role {role}`, or read its log to see why it stopped."
            yield Finding("error", "groups", f"No worker reads {', '.join(lanes)}.", remedy)
    if crowded := [lane for lane in members if 0 < counts[lane] < len(members[lane])]:
        most = max(len(members[lane]) for lane in crowded)
        listed = ", ".join(f"{lane} ({len(members[lane])} for {counts[lane]})" for lane in crowded)
        remedy = f"Run `headrace scale --partitions {most} --apply`, or run fewer replicas."
        yield Finding("warning", "idle_replicas", f"More workers than partitions, so some are idle: {listed}.", remedy)
    if not empty and any(members.values()):
        yield Finding("ok", "groups", "Every lane that is in use has a worker.")


def judge_strangers(members: Mapping[str, Sequence[GroupMember]], database_id: str | None) -> Iterator[Finding]:
    if found := strangers((each for listed in members.values() for each in listed), database_id):
        yield Finding("error", "shared_topics", found, SHARED_REMEDY)


def judge_backlog(reading: BacklogReading) -> Iterator[Finding]:
    if lost := [f"{each.lost:,} in {each.topic}[{each.partition}]" for each in reading.partitions if each.lost]:
        remedy = "Have the producers send them again; a run id that exists starts nothing."
        yield Finding("error", "lost_messages", f"Kafka deleted unread messages: {', '.join(lost)}.", remedy)
    for each in reading.partitions:
        if (age := each.oldest_seconds or 0) > _NEAR_RETENTION_SECONDS:
            message = f"{each.topic} has a message that has been unread for {age / _DAY_SECONDS:.1f} days."
            yield Finding("warning", "retention", message, "Raise the topic's retention.ms until it has drained.")
            break
    if reading.parked:
        listed = ", ".join(f"{count:,} of {workflow}" for workflow, count in reading.parked.items())
        remedy = (
            "Deploy a worker that has their workflow, version and key; `headrace runs show ID` gives the reason."
            " If it is a flow, publish it in the run's workspace."
        )
        yield Finding("error", "parked", f"Runs are parked for missing or changed code: {listed}.", remedy)
    if reading.paused:
        message = f"{reading.paused:,} runs are held because their workflow is paused or disabled."
        yield Finding("warning", "paused", message, "Use `headrace workflows resume`, `enable` or `purge`.")


def judge_workers(latest: Sequence[Heartbeat], settings: Settings) -> Iterator[Finding]:
    for beat in latest:
        yield from judge_clock(f"Worker {beat.pid} on {beat.host}", beat.clock_skew_ms)
    yield from _judge_keys([beat for beat in latest if beat.role != "quarantine"])
    paced = [
        beat
        for beat in latest
        if beat.commit_seconds >= SLOW_COMMIT_SECONDS
        and any(lane.slots < settings.max_in_flight for lane in beat.lanes)
    ]
    if paced:
        slowest = max(beat.commit_seconds for beat in paced)
        message = f"{len(paced)} of {len(latest)} workers have slowed their intake: commits take {slowest:.2f} s."
        yield Finding("warning", "intake", message, "They speed up by themselves once commits do.")


def _judge_keys(workers: Sequence[Heartbeat]) -> Iterator[Finding]:
    wrapping = {beat.master_keys[0] for beat in workers if beat.master_keys}
    if lacking := [beat for beat in workers if not wrapping.issubset(beat.master_keys)]:
        message = f"{len(lacking)} of {len(workers)} workers lack a key that others encrypt with, and park those runs."
        remedy = "Give all of them the same encryption.keys; `headrace encryption status` shows who has which."
        yield Finding("warning", "encryption", message, remedy)


def judge_clock(machine: str, skew_ms: int) -> Iterator[Finding]:
    if abs(skew_ms) > _SKEW_MS:
        message = f"{machine} is {abs(skew_ms) / 1000:.1f} s {'behind' if skew_ms > 0 else 'ahead of'} MongoDB's clock."
        remedy = "Run NTP on both. Timers follow MongoDB's clock, but messages' ages follow their senders'."
        yield Finding("warning", "clock", message, remedy)
