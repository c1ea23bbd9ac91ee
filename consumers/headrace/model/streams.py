"""What steps write while they execute: the chunks of streams, and checkpoints.

A run has one *log* for all of it, made of consecutively numbered pages. A chunk's id is its page and its place there.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from headrace.model.errors import BadInput, Code

MAX_CHUNK_BYTES = 900_000
MAX_CHECKPOINT_BYTES = 900_000
MAX_PROGRESS_BYTES = 4000
MAX_STREAMS_PER_CALL = 100

_ID = re.compile(r"([0-9]{10})-[0-9]{5}")


class Chunk(Struct, frozen=True, gc=False):
    """One value of a stream, or a reset. Ids sort as text, in the stream's order."""

    id: str
    value: Any
    # The step call that wrote it, such as "answer#1".
    call: str
    # The call is executing again. A reset has no value, and voids that call's chunks from the id `since` on.
    reset: bool = False
    since: str | None = None

    def voids(self, earlier: "Chunk") -> bool:
        """Whether this is a reset that takes back the other chunk."""
        return self.since is not None and earlier.call == self.call and self.since <= earlier.id < self.id


def chunk_id(page: int, place: int) -> str:
    return f"{page:010d}-{place:05d}"


def page_of(identity: object) -> int:
    """The page that a chunk's id names. Raises BadInput for anything but an id."""
    if not isinstance(identity, str) or (match := _ID.fullmatch(identity)) is None:
        raise BadInput(Code.INVALID_MESSAGE, f"`after` must be the id of a chunk, such as {chunk_id(3, 0)!r}")
    return int(match[1])


class Section(Struct, array_like=True, gc=False):
    """Consecutive chunks of one call in one stream."""

    stream: str
    call: str
    # The first one's place on the page.
    first: int
    # A JSON array. If they are `binary`, it holds their base64.
    values: Raw
    binary: bool


class Reset(Struct, frozen=True, array_like=True):
    stream: str
    call: str
    since: str
    id: str

    def chunk(self) -> Chunk:
        return Chunk(self.id, None, self.call, True, self.since)


class CallState(Struct, omit_defaults=True):
    """What the next owner must know of a call. It counts until a later one, or the call's result."""

    call: str
    # Every generation numbers its calls from 1.
    generation: int
    # Each stream that it has written, with the first chunk since its checkpoint or reset; "" if there is none.
    written: list[tuple[str, str]] = []
    # The streams that it has closed, and how many of them before its checkpoint.
    closes: list[str] = []
    kept_closes: int = 0
    # The page that holds its checkpoint.
    checkpoint: int | None = None


class Checkpoint(Struct, array_like=True, gc=False):
    generation: int
    call: str
    value: Raw
    types: str = ""


class LogPage(Struct, omit_defaults=True):
    """One document of a log. Only `chunks` and `checkpoints` hold payloads."""

    seq: int
    epoch: int
    at: int = 0
    generation: int = 0
    # No page before this one has a call's state that still counts.
    states_from: int = 0
    # JSON lists of Section and of Checkpoint.
    chunks: bytes = b""
    checkpoints: bytes = b""
    states: list[CallState] = []
    # The streams that may begin on this page, and those that end with it.
    opens: list[str] = []
    closes: list[str] = []
    resets: list[Reset] = []
    # It is the first page of its generation, so nothing from here on refers to an earlier one.
    saved: bool = False


encode_list = msgspec.json.Encoder().encode
decode_sections = msgspec.json.Decoder(list[Section]).decode
decode_checkpoints = msgspec.json.Decoder(list[Checkpoint]).decode
_decode_json = msgspec.json.Decoder(list[Raw]).decode
_decode_binary = msgspec.json.Decoder(list[bytes]).decode


def undecoded_chunks(section: Section, page: int) -> list[Chunk]:
    """Each value is `bytes` if bytes were written, and otherwise JSON as a `msgspec.Raw`."""
    values = _decode_binary(section.values) if section.binary else _decode_json(section.values)
    prefix, call = chunk_id(page, 0)[:-5], section.call
    return [Chunk(f"{prefix}{place:05d}", value, call) for place, value in enumerate(values, section.first)]
