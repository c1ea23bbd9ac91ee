"""The wire format: what producers in any language write, and how records are read."""

import hashlib
from datetime import datetime
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from headrace.model import records
from headrace.model.errors import BadInput, Code
from headrace.model.payloads import MAX_NAME_BYTES, MAX_TYPES_BYTES, NULL, check_limits, check_name
from headrace.model.records import Headers, Record
from headrace.model.tags import MAX_TAGS, check_tags

FORMAT = 1
DEFAULT_WORKSPACE = "default"
MAX_CAUSE_DEPTH = 10

RowEvent = Literal["created", "updated", "deleted"]
Cause = Annotated[tuple[str, ...], Meta(max_length=100, description="The workflows that led to this, oldest first")]
Types = Annotated[
    str, Meta(max_length=MAX_TYPES_BYTES, description="Written by the Python client, for Python readers. Leave it out")
]
Tags = Annotated[dict[str, str], Meta(max_length=MAX_TAGS, description="Names and values to find the run by")]
_OF_FORKS = "Written by Headrace for a fork. Leave it out"
_NULL = Raw(NULL)
_NO_IMAGES = (_NULL, _NULL)


class Envelope(Struct, kw_only=True, omit_defaults=True):
    v: int = FORMAT
    workspace: str = DEFAULT_WORKSPACE


class Start(Envelope, tag="start", kw_only=True):
    """Start a run. One run exists per workspace and run id, however often this is sent."""

    workflow: str
    run_id: str | None = None
    input: Raw = _NULL
    at: Annotated[datetime, Meta(tz=True, description="Start no earlier than this")] | None = None
    deadline: Annotated[float, Meta(gt=0, description="Seconds until the run is stopped")] | None = None
    cause: Cause = ()
    types: Types = ""
    tags: Tags | None = None
    origin: Annotated[str, Meta(description="The id of the run that this one does over")] | None = None
    origin_step: Annotated[str, Meta(max_length=400, description=_OF_FORKS)] | None = None
    copy_id: Annotated[str, Meta(pattern="^[0-9a-f]{0,32}$", description=_OF_FORKS)] = ""
    copy_pages: Annotated[int, Meta(ge=0, le=10_000, description=_OF_FORKS)] = 0
    only_python: Annotated[bool, Meta(description="Start the app's workflow, even if a flow has its name")] = False


class Named(Envelope, kw_only=True):
    run_id: str
    name: str
    payload: Raw = _NULL
    id: str | None = None
    types: Types = ""


class Signal(Named, tag="signal"):
    """Mail for a run, delivered once per id. It may precede the run."""


class Update(Named, tag="update"):
    """Mail for an entity, whose answer is stored under the id."""


class Query(Named, tag="query"):
    """A question about an entity's saved state, whose answer is stored under the id."""


class Cancel(Envelope, tag="cancel", kw_only=True):
    """Cancel a run. `force` skips its clean-up."""

    run_id: str
    force: bool = False
    id: str | None = None


class Resume(Envelope, tag="resume", kw_only=True):
    """Sent by workers alone: continue a stored run, unless its epoch has moved on."""

    run_id: str
    epoch: Annotated[int, Meta(ge=0, lt=2**62)]


class Row(Struct, kw_only=True, omit_defaults=True):
    """One changed row."""

    row_id: str
    event: RowEvent
    row: Raw = _NULL
    before: Raw = _NULL
    field_types: Raw = _NULL


class RowMessage(Envelope, kw_only=True):
    """One row change (`row_id`, `event`, `row`, `before`), or many in `rows`."""

    worksheet: str
    id: str | None = None
    cause: Cause = ()
    row_id: str | None = None
    event: RowEvent | None = None
    row: Raw = _NULL
    before: Raw = _NULL
    # For flows; see `field_types.py`.
    field_types: Raw = _NULL
    # Left undecoded, so that one bad row does not cost the others.
    rows: list[Raw] | None = None
    # Rows that a backfill found, in the form of `rows`, which is then empty. Only date triggers see them.
    existing: list[Raw] | None = None


class _Addressed(Struct):
    workspace: str = DEFAULT_WORKSPACE


class _Kind(Struct):
    v: int = FORMAT
    type: str = "start"


Message = Start | Signal | Update | Query | Cancel | Resume
_Decoded = TypeVar("_Decoded")
_kind = msgspec.json.Decoder(_Kind)
_addressed = msgspec.json.Decoder(_Addressed)
_start = msgspec.json.Decoder(Start)
_rows = msgspec.json.Decoder(RowMessage)
_row = msgspec.json.Decoder(Row)
_any = msgspec.json.Decoder(Raw)
_DECODERS: dict[str, msgspec.json.Decoder[Message]] = {
    str(kind.__struct_config__.tag): msgspec.json.Decoder(kind)
    for kind in (Start, Signal, Update, Query, Cancel, Resume)
}
_NAME_FIELDS = {
    kind: tuple(name for name in ("workspace", "workflow", "run_id", "name", "id") if name in kind.__struct_fields__)
    for kind in (Start, Signal, Update, Query, Cancel, Resume)
} | {RowMessage: ("workspace", "worksheet", "row_id", "id")}


def encode_message(message: Message | RowMessage) -> bytes:
    """Encode a message as JSON. Raises BadInput for what a worker would refuse."""
    _check_names(message)
    data = msgspec.json.encode(message)
    if isinstance(message, RowMessage):
        decode_rows(data)
    elif isinstance(message, Start) and (message.at is not None or message.deadline is not None or message.cause):
        # Only decoding checks these fields' bounds. An infinite deadline is written as null, so compare too.
        if _parse(_start, _checked(data, envelope=1)).deadline != message.deadline:
            raise BadInput(Code.INVALID_MESSAGE, "`deadline` must be a finite number of seconds")
    else:
        check_limits(data, "the message", envelope=1)
    return data


def decode_message(value: bytes | None) -> Message:
    data = _checked(value, envelope=1)
    kind = _parse(_kind, data)
    _check_format(kind.v)
    decoder = _DECODERS.get(kind.type)
    if decoder is None:
        raise BadInput(Code.INVALID_MESSAGE, f"`type` must be one of {', '.join(_DECODERS)}")
    message = _parse(decoder, data)
    _check_names(message)
    return message


def decode_rows(value: bytes | None) -> RowMessage:
    data = _checked(value, envelope=3)
    try:
        message = _parse(_rows, data)
    except BadInput:
        _check_format(_parse(_kind, data).v)
        raise
    _check_format(message.v)
    _check_names(message)
    if message.existing is not None and message.rows != []:
        raise BadInput(Code.INVALID_MESSAGE, "with `existing`, `rows` must be an empty list")
    if message.rows is None:
        _check_row(message)
    elif message.row_id is not None or message.event is not None or (message.row, message.before) != _NO_IMAGES:
        raise BadInput(Code.INVALID_MESSAGE, "give either `rows` or one row's `row_id`, `event`, `row` and `before`")
    return message


def decode_row(data: Raw) -> Row:
    row = _parse(_row, data)
    check_name(row.row_id, "`row_id`")
    _check_row(row)
    return row


def decode_value(value: bytes | None) -> bytes:
    """The JSON of a record on a user's own topic."""
    if value and value[0] == 0 and len(value) >= 5:
        raise BadInput(
            Code.INVALID_JSON,
            f"the record is not JSON: it starts with a schema registry's frame, for the schema "
            f"{int.from_bytes(value[1:5])}. Give OnTopic a decode= function, such as the registry's deserializer",
        )
    return bytes(_parse(_any, _checked(value, envelope=0)))


def message_id(record: Record) -> str:
    """Derive an id for a message that has none. It stays the same through redelivery, forwarding and redriving."""
    kept = record.headers and record.headers.get(records.MESSAGE_ID)
    if kept and len(kept) <= 256 and kept.isascii():
        return kept.decode()
    origin = kept or f"{record.lane}/{record.partition}/{record.offset}/{record.timestamp_ms}".encode()
    return hashlib.blake2b(origin, digest_size=12).hexdigest()


def workspace_of(value: bytes | None, headers: Headers | None) -> str | None:
    """Whose record it is, as far as can be told of one that may be invalid or encrypted."""
    if headers and (named := headers.get(records.WORKSPACE) or headers.get(records.ENCRYPTED)):
        return named[:MAX_NAME_BYTES].decode(errors="replace")
    try:
        return check_name(_addressed.decode(value or b"").workspace, "it")
    except (ValueError, RecursionError):
        return None


def origin_time(headers: Headers | None) -> int:
    """When the record behind a dead letter was sent, or 0 if the letter does not say."""
    return _time_in(headers, records.ORIGIN_TIMESTAMP)


def order_time(record: Record) -> int:
    """The time that gives a start its place among others."""
    if not (record.headers and (later := _time_in(record.headers, records.ORDER_TIMESTAMP))):
        return record.timestamp_ms
    return max(record.timestamp_ms, later)


def _time_in(headers: Headers | None, name: str) -> int:
    header = headers.get(name, b"") if headers else b""
    return int(header) if header.isdigit() and len(header) < 19 else 0


def delivery_attempt(record: Record) -> int:
    header = record.headers.get(records.ATTEMPT) if record.headers else None
    if header is None:
        return 1
    if not (header.strip().isdigit() and len(header) < 10 and int(header) > 0):
        raise BadInput(Code.INVALID_HEADER, f"the header {records.ATTEMPT} must be a whole number from 1, as text")
    return int(header)


def _checked(value: bytes | None, envelope: int) -> bytes:
    if value is None:
        raise BadInput(Code.INVALID_MESSAGE, "the record is a tombstone: it has no value")
    check_limits(value, "the message", envelope=envelope)
    if value.isascii():
        return value
    try:
        return value.decode("utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise BadInput(Code.INVALID_JSON, f"the message is not valid UTF-8 (byte {error.start})") from None


def _parse(decoder: msgspec.json.Decoder[_Decoded], data: bytes | Raw) -> _Decoded:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise BadInput(Code.INVALID_MESSAGE, str(error)[:300]) from None
    except msgspec.DecodeError as error:
        raise BadInput(Code.INVALID_JSON, str(error)) from None


def _check_format(version: int) -> None:
    if version != FORMAT:
        raise BadInput(Code.UNSUPPORTED_VERSION, f"`v` is {str(version)[:20]}, and this release reads format {FORMAT}")


def _check_names(message: Message | RowMessage) -> None:
    for name in _NAME_FIELDS[type(message)]:
        value = getattr(message, name)
        # Nearly every name passes the quick test, and this runs for every record.
        if value is not None and not (type(value) is str and 0 < len(value) <= MAX_NAME_BYTES and value.isascii()):
            check_name(value, f"`{name}`")
    for workflow in getattr(message, "cause", ()):
        check_name(workflow, "a name in `cause`")
    if type(message) is Start:
        if message.tags is not None:
            check_tags(message.tags)
        if message.origin is not None:
            check_name(message.origin, "`origin`")


def _check_row(row: Row | RowMessage) -> None:
    if row.row_id is None or row.event is None:
        missing = "row_id" if row.row_id is None else "event"
        raise BadInput(Code.INVALID_MESSAGE, f"Object missing required field `{missing}`")
    if bytes(row.row)[0] not in b"{n":
        raise BadInput(Code.INVALID_MESSAGE, "`row` must be an object or null")
    if bytes(row.before)[0] not in b"{n":
        raise BadInput(Code.INVALID_MESSAGE, "`before` must be an object or null")
