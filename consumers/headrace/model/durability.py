"""How the topics really are, and what about them could lose a message or stop writes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace.model.controls import FOREVER
from headrace.model.durations import DAY_MS
from headrace.model.topics import DEAD_LETTER, RETENTION_DAYS, TOPICS

USUAL_COPIES = 3
# Room for the largest record that a default topic takes, with the headers that explain it.
DEAD_LETTER_BYTES = 2 * 1024 * 1024
_MESSAGE_BYTES = 1_000_000
_SMALL_LOG_BYTES = 2**30

Level = Literal["warning", "error"]


class Weakness(NamedTuple):
    level: Level
    message: str
    remedy: str


@dataclass(frozen=True, slots=True)
class TopicState:
    lane: str
    topic: str
    # Each is that of the partition which has fewest. A partition with no leader has none in sync.
    copies: int
    in_sync: int
    # None if Kafka does not allow it to be read. A managed service may leave some options out.
    config: Mapping[str, str] | None

    def number(self, option: str) -> int | None:
        text = (self.config or {}).get(option) or ""
        return int(text) if text.removeprefix("-").isdigit() else None


@dataclass(frozen=True, slots=True)
class ClusterState:
    # Those that answer, and those that are down but hold a copy.
    brokers: int
    topics: Sequence[TopicState]


def weaknesses(cluster: ClusterState, replication_factor: int | None, retention_days: float) -> list[Weakness]:
    wanted = replication_factor or min(USUAL_COPIES, cluster.brokers)
    rules: list[Callable[[TopicState], Iterator[Weakness]]] = [
        lambda topic: _copies(topic, wanted),
        _in_sync,
        lambda topic: _retention(topic, retention_days),
        _size,
    ]
    # Topics usually share their faults, so each fault is told once, with its topics.
    affected: dict[Weakness, list[str]] = {}
    for rule in rules:
        for topic in cluster.topics:
            for weakness in rule(topic):
                affected.setdefault(weakness, []).append(topic.topic)
    return [each._replace(message=f"{_listed(names)}: {each.message}") for each, names in affected.items()]


def unwritable(cluster: ClusterState) -> str | None:
    """Describe a topic that wants more copies in sync than it has at all, if there is one."""
    for topic in cluster.topics:
        if (topic.number("min.insync.replicas") or 0) > topic.copies:
            found = next(_in_sync(topic))
            return f"{topic.topic}: {found.message} {found.remedy}"
    return None


def longest_retention_ms(cluster: ClusterState) -> int:
    """Kafka deletes a segment only when its newest record is too old. An option that cannot be read counts as usual."""
    usual = RETENTION_DAYS * DAY_MS
    longest = 0
    for topic in cluster.topics:
        kept_ms, segment_ms = topic.number("retention.ms"), topic.number("segment.ms")
        if (kept_ms or 0) < 0 or "delete" not in ((topic.config or {}).get("cleanup.policy") or "delete"):
            return FOREVER
        longest = max(longest, (usual if kept_ms is None else kept_ms) + (segment_ms or usual))
    return min(longest, FOREVER)


def count_of_copies(count: int) -> str:
    return "1 copy" if count == 1 else f"{count} copies"


def _listed(names: Sequence[str]) -> str:
    return f"All {len(names)} topics" if len(names) == len(TOPICS) else ", ".join(names)


def _set(option: str, value: object) -> str:
    return f"Set {option}={value} with kafka-configs.sh --alter."


def _copies(topic: TopicState, wanted: int) -> Iterator[Weakness]:
    if topic.copies < wanted:
        message = f"{count_of_copies(topic.copies)}, not {wanted}, so losing a broker can lose acknowledged messages."
        remedy = (
            "Add copies with kafka-reassign-partitions.sh. Or, once it is drained and its producers are stopped, delete"
            " the topic and run `headrace topics apply`. A topic that a producer made has the broker's defaults."
        )
        yield Weakness("error" if topic.copies == 1 else "warning", message, remedy)
    if topic.copies > 1 and (topic.config or {}).get("unclean.leader.election.enable") == "true":
        message = "a copy that lacks acknowledged messages may become the leader."
        yield Weakness("warning", message, _set("unclean.leader.election.enable", "false"))


def _in_sync(topic: TopicState) -> Iterator[Weakness]:
    minimum, option = topic.number("min.insync.replicas"), "min.insync.replicas"
    best = 2 if topic.copies >= USUAL_COPIES else 1
    bring_back = "Bring back the brokers that are down or behind."
    if minimum is not None and minimum > topic.copies:
        message = f"{option} is {minimum}, with only {count_of_copies(topic.copies)}, so Kafka may refuse every write."
        yield Weakness("error", message, _set(option, best))
    elif topic.in_sync < (minimum or 1):
        message = f"a partition has {count_of_copies(topic.in_sync)} in sync and needs {minimum or 1}, so writes fail."
        yield Weakness("error", message, bring_back)
    elif topic.in_sync < topic.copies:
        yield Weakness("warning", f"a partition has only {topic.in_sync} of {topic.copies} copies in sync.", bring_back)
    if minimum == 1 and topic.copies >= USUAL_COPIES:
        message = f"{option} is 1, so a message can be acknowledged with one copy."
        yield Weakness("warning", message, _set(option, best))
    elif minimum == topic.copies > 1:
        message = f"{option} is {minimum}, which is every copy, so restarting a broker stops writes."
        yield Weakness("warning", message, _set(option, best) if best > 1 else "Add a third copy.")


def _retention(topic: TopicState, retention_days: float) -> Iterator[Weakness]:
    if "compact" in (policy := (topic.config or {}).get("cleanup.policy") or ""):
        message = f"cleanup.policy is {policy}, so Kafka deletes unread messages that share a key with a later one."
        yield Weakness("error", message, _set("cleanup.policy", "delete"))
    usual = _set("retention.ms", RETENTION_DAYS * DAY_MS)
    if (kept_ms := topic.number("retention.ms")) is not None:
        if 0 <= kept_ms < RETENTION_DAYS * DAY_MS:
            message = f"unread messages are deleted after {kept_ms / 3_600_000:.3g} h, not {RETENTION_DAYS} days."
            yield Weakness("warning", message, usual)
        elif topic.lane != DEAD_LETTER and not 0 <= kept_ms < retention_days * DAY_MS:
            message = "messages are kept longer than finished runs, so a start that is read again could run twice."
            yield Weakness("warning", message, f"{usual} Or raise retention_days above it.")
    if (kept_bytes := topic.number("retention.bytes")) is not None and 0 <= kept_bytes < _SMALL_LOG_BYTES:
        message = f"a partition's oldest messages are deleted past {kept_bytes:,} bytes, even if they are unread."
        yield Weakness("warning", message, _set("retention.bytes", -1))


def _size(topic: TopicState) -> Iterator[Weakness]:
    dead = topic.lane == DEAD_LETTER
    needed = DEAD_LETTER_BYTES if dead else _MESSAGE_BYTES
    if (limit := topic.number("max.message.bytes")) is not None and limit < needed:
        outcome = "large dead letters are cut short" if dead else "large messages are refused"
        yield Weakness("warning", f"max.message.bytes is {limit:,}, so {outcome}.", _set("max.message.bytes", needed))
