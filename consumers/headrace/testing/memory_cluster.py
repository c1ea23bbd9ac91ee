"""Kafka's side of the in-memory broker: partitioned logs, and consumer groups that rebalance."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from headrace.model.durations import DAY_MS
from headrace.model.records import Outgoing, Position, Record, SendFailure
from headrace.model.topics import RETENTION_DAYS
from headrace.testing.virtual_loop import clock_ms

MAX_RECORD_BYTES = 1_000_000


@dataclass(slots=True)
class Log:
    start: int = 0
    records: list[Record] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.records)


class Member(Protocol):
    @property
    def partitions(self) -> frozenset[int]: ...

    def revoke(self, keep: frozenset[int]) -> None: ...

    def assign(self, partitions: frozenset[int]) -> None: ...

    def wake(self) -> None: ...


@dataclass(slots=True)
class Group:
    members: list[Member] = field(default_factory=list)
    committed: dict[int, int] = field(default_factory=dict)


class MemoryCluster:
    """What several MemoryBroker objects share. Its methods take effect at once, so tests can call them too."""

    def __init__(self, partitions: int = 4, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.default_partitions = partitions
        self.loop = loop
        self.topics: dict[str, list[Log]] = {}
        self.groups: defaultdict[str, Group] = defaultdict(Group)
        # What brokers report. Nothing here deletes a record because of its age.
        self.longest_retention_ms = RETENTION_DAYS * DAY_MS
        self._keyless = 0

    def create_topic(self, lane: str, partitions: int | None = None) -> None:
        """Create the topic, or add partitions until it has this many."""
        logs = self.topics.setdefault(lane, [])
        missing = (partitions or len(logs) or self.default_partitions) - len(logs)
        if missing > 0:
            logs += [Log() for _ in range(missing)]
            self.rebalance(lane)

    def append(self, record: Outgoing) -> Position | SendFailure:
        logs = self.topics.get(record.lane)
        if not logs:
            return SendFailure(f"the topic {record.lane} does not exist")
        if _size(record.key, record.value, record.headers or {}) > MAX_RECORD_BYTES:
            return SendFailure("the record is too large", too_large=True)
        if record.key is None:
            self._keyless += 1
        partition = (self._keyless if record.key is None else _murmur2(record.key) & 0x7FFFFFFF) % len(logs)
        log = logs[partition]
        timestamp_ms = record.timestamp_ms or clock_ms(self.loop)
        headers = dict(record.headers) if record.headers else None
        log.records.append(Record(record.lane, partition, log.end, timestamp_ms, record.key, record.value, headers))
        for member in self.groups[record.lane].members:
            if partition in member.partitions:
                member.wake()
        return Position(partition, log.end - 1)

    def records(self, lane: str) -> list[Record]:
        return [record for log in self.topics.get(lane, ()) for record in log.records]

    def delete_before(self, lane: str, partition: int, offset: int) -> None:
        """What retention does, whether or not the records were read."""
        log = self.topics[lane][partition]
        offset = min(max(offset, log.start), log.end)
        del log.records[: offset - log.start]
        log.start = offset

    def offsets(self, lane: str) -> dict[int, range]:
        return {partition: range(log.start, log.end) for partition, log in enumerate(self.topics.get(lane, ()))}

    def unread(self, lane: str) -> dict[int, range]:
        committed = self.groups[lane].committed
        return {
            partition: range(max(kept.start, committed.get(partition, 0)), kept.stop)
            for partition, kept in self.offsets(lane).items()
        }

    def rebalance(self, lane: str) -> None:
        """Share the partitions evenly, and move as few as that takes."""
        members = sorted(self.groups[lane].members, key=lambda member: -len(member.partitions))
        if not members:
            return
        count = len(self.topics.get(lane, ()))
        quotas = [count // len(members) + (place < count % len(members)) for place in range(len(members))]
        for member, quota in zip(members, quotas, strict=True):
            member.revoke(keep=frozenset(sorted(member.partitions)[:quota]))
        free = sorted(set(range(count)).difference(*(member.partitions for member in members)))
        for member, quota in zip(members, quotas, strict=True):
            member.assign(frozenset(free.pop(0) for _ in range(quota - len(member.partitions))))


def _size(key: bytes | None, value: bytes | None, headers: Mapping[str, bytes]) -> int:
    return len(key or b"") + len(value or b"") + sum(len(name) + len(text) for name, text in headers.items())


def _murmur2(data: bytes) -> int:
    """The hash of Java's partitioner, so that a key lands where it would in Kafka."""
    factor, mask = 0x5BD1E995, 0xFFFFFFFF
    whole = len(data) & ~3
    state = 0x9747B28C ^ len(data)
    for start in range(0, whole, 4):
        word = int.from_bytes(data[start : start + 4], "little") * factor & mask
        state = (state * factor ^ (word ^ word >> 24) * factor) & mask
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * factor & mask
    state = (state ^ state >> 13) * factor & mask
    return state ^ state >> 15
