"""Creating and growing Headrace's topics. Nothing here shrinks or deletes one."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaError
from confluent_kafka.admin import ConfigResource, NewPartitions, NewTopic  # type: ignore[attr-defined]

from headrace.broker.admin import TIMEOUT_SECONDS, Admin, Denied
from headrace.broker.refusals import DENIED
from headrace.model import topics
from headrace.model.durability import DEAD_LETTER_BYTES, USUAL_COPIES, ClusterState, TopicState
from headrace.model.durations import DAY_MS
from headrace.model.errors import ConfigError, Unavailable
from headrace.model.settings import Settings
from headrace.model.sizing import TopicPlan

_CHANGE_SECONDS = 20.0
_TIMEOUTS: dict[str, Any] = {"request_timeout": _CHANGE_SECONDS, "operation_timeout": _CHANGE_SECONDS}
_IN_SYNC = "min.insync.replicas"
_BAD_OPTION = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)
_REFUSED = (
    *DENIED,
    *_BAD_OPTION,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.TOPIC_EXCEPTION,
)
# Also what Kafka says when another process made the same change first.
_PERHAPS_DONE = (KafkaError.TOPIC_ALREADY_EXISTS, KafkaError.INVALID_PARTITIONS)


def plan(admin: Admin, settings: Settings) -> list[TopicPlan]:
    admin.options.check_together()
    lanes = [topic.name for topic in topics.TOPICS]
    try:
        counts = admin.partition_counts(lanes)
    except Denied as error:
        needed = ", ".join(f"{admin.topic(lane)} ({settings.partitions_for(lane)} partitions)" for lane in lanes)
        raise ConfigError(f"{error}. Headrace must describe, read and write these topics: {needed}") from None
    return [TopicPlan(lane, admin.topic(lane), counts.get(lane, 0), settings.partitions_for(lane)) for lane in lanes]


def apply(admin: Admin, settings: Settings, plans: Sequence[TopicPlan]) -> None:
    """Make every change that Kafka allows, then raise ConfigError for those that it does not."""
    changes = [each for each in plans if each.action in ("create", "grow")]
    missing = [each for each in changes if each.action == "create"]
    replicas = _replicas(admin, settings, missing[0]) if missing else 0
    refusals = _create(admin, missing, replicas)
    # Some services, such as MSK Serverless, choose the in-sync minimum themselves and refuse a topic that names one.
    if again := [each for each, error in refusals.items() if error.code() in _BAD_OPTION]:
        still = _create(admin, again, replicas, without=_IN_SYNC)
        refusals = {each: error for each, error in refusals.items() if each not in again} | still
    if small := [each for each in changes if each.action == "grow"]:
        grown = [NewPartitions(each.topic, each.wanted) for each in small]
        refusals |= _refusals(admin, small, admin.client.create_partitions(grown, **_TIMEOUTS))
    _await_visible(admin, [each for each in changes if each not in refusals])
    if refusals:
        causes = "; ".join(sorted({admin.options.describe(error).rstrip(".") for error in refusals.values()}))
        requests = "; ".join(_request(each, replicas) for each in refusals)
        raise ConfigError(f"Kafka refused to change topics ({causes}). Ask its owner to: {requests}")


def state(admin: Admin, lanes: Sequence[str] = ()) -> ClusterState:
    described = admin.describe(lanes or [topic.name for topic in topics.TOPICS])
    resources = {lane: ConfigResource("topic", admin.topic(lane)) for lane in described}
    asked = admin.client.describe_configs([*resources.values()], request_timeout=TIMEOUT_SECONDS) if resources else {}
    brokers, states = {node.id for node in admin.cluster().nodes}, []
    for lane, topic in described.items():
        unreadable = (*_REFUSED, KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNSUPPORTED_FEATURE)
        found = admin.answer(asked[resources[lane]], f"the topic {topic.name}", expected=unreadable)
        config = None if isinstance(found, KafkaError) else {name: entry.value for name, entry in found.items()}
        copies = min(len(each.replicas) for each in topic.partitions)
        in_sync = min(len(each.isr) if each.leader and each.leader.id >= 0 else 0 for each in topic.partitions)
        brokers |= {node.id for each in topic.partitions for node in each.replicas}
        states.append(TopicState(lane, topic.name, copies, in_sync, config))
    return ClusterState(len(brokers), states)


def _create(
    admin: Admin, missing: Sequence[TopicPlan], replicas: int, without: str = ""
) -> dict[TopicPlan, KafkaError]:
    new = []
    for each in missing:
        config = {name: value for name, value in _config(each.lane, replicas).items() if name != without}
        new.append(NewTopic(each.topic, each.wanted, replicas, config=config))
    return _refusals(admin, missing, admin.client.create_topics(new, **_TIMEOUTS)) if new else {}


def _refusals(admin: Admin, changes: Sequence[TopicPlan], asked: Mapping[str, Any]) -> dict[TopicPlan, KafkaError]:
    refusals = {}
    for each in changes:
        error = admin.answer(asked[each.topic], f"the topic {each.topic}", expected=_REFUSED + _PERHAPS_DONE)
        if error is not None and not _done_by_another(each, error):
            refusals[each] = error
    return refusals


def _done_by_another(change: TopicPlan, error: KafkaError) -> bool:
    if change.action == "create":
        return error.code() == KafkaError.TOPIC_ALREADY_EXISTS
    return error.code() == KafkaError.INVALID_PARTITIONS


def _replicas(admin: Admin, settings: Settings, sample: TopicPlan) -> int:
    if settings.kafka.replication_factor is not None:
        return settings.kafka.replication_factor
    answering = len(admin.cluster().nodes)
    # Brokers that are down are not listed, but the controller knows them, and gives them copies to catch up on.
    for count in range(USUAL_COPIES, answering, -1):
        asked = admin.client.create_topics([NewTopic(sample.topic, 1, count)], validate_only=True, **_TIMEOUTS)
        error = admin.answer(asked[sample.topic], f"the topic {sample.topic}", expected=_REFUSED + _PERHAPS_DONE)
        if error is None:
            return count
        if error.code() == KafkaError.TOPIC_ALREADY_EXISTS:
            # Another process is creating the topics too, and has found out how many copies they can have.
            _await_visible(admin, [sample])
            made = admin.describe([sample.lane]).get(sample.lane)
            return min(USUAL_COPIES, max(answering, len(made.partitions[0].replicas) if made else 0))
    return min(USUAL_COPIES, answering)


def _config(lane: str, replicas: int) -> dict[str, str]:
    config = {
        "cleanup.policy": "delete",
        "retention.ms": str(topics.RETENTION_DAYS * DAY_MS),
        # Two copies of every acknowledged record, where that still lets one broker restart.
        _IN_SYNC: "2" if replicas >= USUAL_COPIES else "1",
    }
    if lane == topics.DEAD_LETTER:
        config["max.message.bytes"] = str(DEAD_LETTER_BYTES)
    return config


def _request(change: TopicPlan, replicas: int) -> str:
    if change.action == "grow":
        return f"grow {change.topic} from {change.current} to {change.wanted} partitions"
    config = ", ".join(f"{name}={value}" for name, value in _config(change.lane, replicas).items())
    return f"create {change.topic} with {change.wanted} partitions, replication factor {replicas}, {config}"


def _await_visible(admin: Admin, changes: Sequence[TopicPlan]) -> None:
    """Wait until brokers show the changes, which they learn of a moment after the controller confirms them."""
    deadline = time.monotonic() + _CHANGE_SECONDS
    while True:
        counts = admin.partition_counts([each.lane for each in changes])
        late = [each.topic for each in changes if counts.get(each.lane, 0) < (each.wanted if each.current else 1)]
        if not late:
            return
        if time.monotonic() > deadline:
            raise Unavailable(f"Kafka has not finished changing {', '.join(late)}; try again")
        time.sleep(0.05)
