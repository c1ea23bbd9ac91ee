"""Kafka records as the rest of the code sees them."""

from typing import NamedTuple

import msgspec

ATTEMPT = "x-delivery-attempt"
REDIRECT_REASON = "x-redirect-reason"
ORIGIN_TOPIC = "x-origin-topic"
ORIGIN_PARTITION = "x-origin-partition"
ORIGIN_OFFSET = "x-origin-offset"
# An event's own time. Kafka deletes records by their timestamps, so an old one there would shorten the record's life.
ORIGIN_TIMESTAMP = "x-origin-timestamp"
MESSAGE_ID = "x-message-id"
ERROR_CODE = "x-error-code"
ERROR_MESSAGE = "x-error-message"
TRUNCATED_FROM = "x-truncated-from-bytes"
WORKSPACE = "x-workspace"
RUN_ID = "x-run-id"
# On a trigger's dead letter, so that its redrive fires that workflow alone.
WORKFLOW = "x-workflow"
# On a triggered start whose event is dated before an earlier record of its partition: the later of the two times.
ORDER_TIMESTAMP = "x-order-timestamp"
# On a row event: hex digits that order it among its row's events of the same millisecond.
EVENT_ORDER = "x-event-order"
TRACEPARENT = "traceparent"
# On a record whose value is encrypted: the workspace whose key it is under.
ENCRYPTED = "x-encrypted"
OWN_HEADERS = frozenset(value for name, value in list(globals().items()) if name.isupper())

Headers = dict[str, bytes]


class Record(msgspec.Struct, gc=False):
    """A record that was read. `lane` is its topic without the prefix. A header that has no value is empty.

    From a lane's source, `timestamp_ms` is the event's own time. Read in any other way, it is Kafka's timestamp.
    """

    lane: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None
    # Which assignment of the partition it was read under; the source alone interprets it.
    generation: int = 0


class Outgoing(msgspec.Struct, gc=False):
    """A record to send. `timestamp_ms` is the event's own time, if that is not now."""

    lane: str
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None
    timestamp_ms: int | None = None
    # The timestamp that Kafka gets, and deletes the record by. 0 is the time of sending.
    written_ms: int = 0


class Position(NamedTuple):
    partition: int
    offset: int


class SendFailure(NamedTuple):
    """Kafka did not acknowledge a record. One that timed out may still have been written."""

    reason: str
    too_large: bool = False
    # Sending again will not help until a right or an option is changed. The reason says which.
    refused: bool = False
