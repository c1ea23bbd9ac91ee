"""How far each lane's group is behind."""

import msgspec


class PartitionLag(msgspec.Struct, frozen=True):
    lane: str
    topic: str
    group: str
    partition: int
    # None until the group has committed here.
    committed: int | None
    end: int
    # Unread records that still exist. Kafka's own tool shows `lag + lost`.
    lag: int
    # Unread records that were deleted, until a worker moves the commit past them.
    lost: int
    # The client id of the member that reads it: `headrace-<host>-<pid>`.
    owner: str | None
    # The age of the first unread record; None when there is none.
    oldest_seconds: float | None


class GroupMember(msgspec.Struct, frozen=True):
    client_id: str
    host: str
    partitions: tuple[int, ...]
