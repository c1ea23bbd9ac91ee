"""What a step writes while it executes, as it is stored. A worker and the test kit check it alike."""

import sys
from enum import Enum
from typing import Any, Protocol, Self

import msgspec

from headrace.model import payloads
from headrace.model.errors import BadInput, Code, Fatal, Refused
from headrace.model.notices import warn_once
from headrace.model.streams import MAX_CHECKPOINT_BYTES, MAX_CHUNK_BYTES, MAX_PROGRESS_BYTES, MAX_STREAMS_PER_CALL
from headrace.sdk.codec import encode
from headrace.sdk.values import shapes
from headrace.sdk.values.hints import is_record
from headrace.sdk.values.rebuild import Rebuilder

BINARY = (bytes, bytearray, memoryview)
_encode = msgspec.json.Encoder().encode


class StreamWriter(Protocol):
    """What `current_step().stream(name)` gives. Any thread of the step may use it. A `with` block closes it."""

    __slots__ = ()

    def write(self, value: Any) -> None:
        """Add a chunk: JSON, or bytes. It blocks while the store is behind. In a coroutine, use `awrite`."""

    async def awrite(self, value: Any) -> None:
        """Add a chunk, and wait while the store is behind."""

    def close(self) -> None:
        """End the stream for its readers, once this step's result is recorded."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A block that raises leaves the stream open, since the step may catch that and go on."""
        if kind is None:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)


def check_stream(name: object, opened: int) -> str:
    """Return the name of a stream that a call may open beside the others that it has."""
    if opened >= MAX_STREAMS_PER_CALL:
        raise BadInput(Code.LIMIT_EXCEEDED, f"a step may write to {MAX_STREAMS_PER_CALL} streams")
    return payloads.check_name(name, "the stream's name")


def closed_error(name: str) -> Refused:
    return Refused(f"the stream {name} is closed, and takes no more chunks; write to one of another name")


def encode_chunk(value: Any, stream: str) -> bytes:
    """JSON, in which bytes are base64."""
    if type(value) is str and len(value) < MAX_CHUNK_BYTES // 6:
        try:
            return _encode(value)
        except UnicodeEncodeError:
            pass
    what = f"a chunk of the stream {stream}"
    if not isinstance(value, BINARY):
        return _within(payloads.encode(value, what), MAX_CHUNK_BYTES, what)
    return _encode(_within(bytes(value), MAX_CHUNK_BYTES, what))


def encode_checkpoint(value: Any) -> bytes:
    return _within(encode(value, "a checkpoint"), MAX_CHECKPOINT_BYTES, "a checkpoint")


class _ImportedClasses:
    """No hint says what a checkpoint holds. But only its step wrote it, so it may name any class of data."""

    def find_class(self, module: str, name: str) -> type | None:
        kind: Any = sys.modules.get(module)
        for part in name.split("."):
            kind = getattr(kind, part, None)
        if isinstance(kind, type) and (is_record(kind) or issubclass(kind, Enum) or hasattr(kind, "_fields")):
            return kind
        return None


def decode_checkpoint(data: bytes, step: str) -> Any:
    value = payloads.decode(data)
    if types := payloads.types_of(data):
        rebuilder = Rebuilder(_ImportedClasses())
        try:
            value = rebuilder.value(value, shapes.unpack(types))
        except Exception as error:
            raise Fatal(
                f"the checkpoint of step {step} no longer fits its class ({type(error).__name__}); give new fields "
                "defaults, and retry the run"
            ) from None
        for name in rebuilder.unknown[:1]:
            warn_once(
                f"The checkpoint of step {step} has a {name}, which comes back as plain JSON; use a dataclass, model, "
                "struct, named tuple or enum that is defined at the top of a module"
            )
    return value


def encode_progress(value: Any) -> bytes:
    return _within(payloads.encode(value, "a step's progress"), MAX_PROGRESS_BYTES, "a step's progress")


def _within(data: bytes, limit: int, what: str) -> bytes:
    if len(data) > limit:
        raise BadInput(Code.LIMIT_EXCEEDED, f"{what} is {len(data):,} bytes; the size limit is {limit // 1000} KB")
    return data
