"""Values that are too large for a message or a page, and are stored apart.

Wherever such a value would be, its JSON is a short text for people, and its `types` name the stored value. No user's
JSON can be taken for that.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from headrace.model.errors import BadInput, Code
from headrace.model.journal import Answer, Done, Ended, Entry, Notes, Received, Saved, Send, StartChild, WriteDeadLetter
from headrace.model.letters import Letter, Reply
from headrace.model.payloads import MAX_BYTES

# Other `types` are base64.
MARK = "@large:"
_REFERENCE = re.compile(rf"{MARK}([0-9a-f]{{32}}):(\d{{1,8}}):")
_IN_JSON = re.compile(f'"{_REFERENCE.pattern}'.encode())

# A value's JSON and its types.
Value = tuple[bytes | Raw, str]
_Holder = TypeVar("_Holder", bound=Entry | Letter | Reply)


class Reference(NamedTuple):
    digest: str
    size: int

    @property
    def text(self) -> bytes:
        """The JSON that stands in the value's place."""
        return f'"(a large value of {self.size:,} bytes)"'.encode()

    def around(self, json: bytes | Raw) -> tuple[bytes, bytes]:
        """What comes before and after the value. That is nothing, except in the report of a failed run."""
        before, _, after = bytes(json).partition(self.text)
        return before, after

    def ahead_of(self, types: str) -> str:
        return f"{MARK}{self.digest}:{self.size}:{types}"


def reference_of(types: str) -> Reference | None:
    match = _REFERENCE.match(types) if types else None
    return match and Reference(match[1], int(match[2]))


def own_types(types: str) -> str:
    return _REFERENCE.sub("", types, 1)


def references_in(stored: bytes) -> set[Reference]:
    """Those of encoded entries or letters. A user's text that looks like one is taken for one, which does no harm."""
    return {Reference(digest.decode(), int(size)) for digest, size in _IN_JSON.findall(stored)}


def full_size(json: bytes | Raw, types: str) -> int:
    """The bytes that a value takes once it is loaded."""
    return len(json) + reference.size if types and (reference := reference_of(types)) else len(json)


def set_apart(json: bytes | Raw, types: str) -> tuple[Reference, Value]:
    """The reference to store a value under, and what takes its place."""
    reference = Reference(hashlib.sha256(memoryview(json)).hexdigest()[:32], len(json))
    return reference, (reference.text, reference.ahead_of(types))


def restored(json: bytes | Raw, types: str, loaded: Mapping[Reference, bytes | None]) -> Value:
    """The value itself, if it has been loaded. One that was not found keeps only the mark, and fails its reader."""
    if (reference := reference_of(types)) is None or reference not in loaded:
        return json, types
    if (data := loaded[reference]) is None:
        return json, MARK
    before, after = reference.around(json)
    return before + data + after if before else data, own_types(types)


def missing(what: str) -> BadInput:
    return BadInput(Code.VALUE_MISSING, f"{what} was stored apart for its size, and is not there any more")


def values_of(holder: Entry | Letter | Reply) -> tuple[Value, ...]:
    """The values that a journal entry, letter or reply has and that may be large."""
    match holder:
        case Done():
            return ((holder.result, holder.notes.types if holder.notes else ""),)
        case Ended() | Reply():
            return ((holder.result, holder.types),)
        case StartChild():
            return ((holder.input, holder.types),)
        case Letter():
            return ((holder.payload, holder.types),)
        case Received() | Send() | WriteDeadLetter():
            return values_of(holder.letter) if holder.letter else ()
        case Answer():
            return values_of(holder.reply)
        case Saved():
            return ((holder.data, holder.types), *((each.payload, each.types) for each in holder.signals))
    return ()


def references_of(holder: Entry | Letter | Reply) -> list[Reference]:
    return [reference for _, types in values_of(holder) if types and (reference := reference_of(types))]


def has_large_value(entries: Iterable[Entry]) -> bool:
    for entry in entries:
        # Nearly every entry is one of these two, and every entry is asked about.
        if type(entry) is Done or type(entry) is Ended:
            if len(entry.result) > MAX_BYTES:
                return True
        elif any(len(json) > MAX_BYTES for json, _ in values_of(entry)):
            return True
    return False


def with_values(holder: _Holder, change: Callable[[bytes | Raw, str], Value]) -> _Holder:
    """A copy in which each of `values_of` has been changed."""

    def changed(field: str, json: bytes | Raw, types: str) -> dict[str, object]:
        json, types = change(json, types)
        return {field: Raw(json), "types": types}

    fields: dict[str, object] = {}
    match holder:
        case Done():
            fields = changed("result", *values_of(holder)[0])
            notes = replace(holder.notes or Notes(), types=fields.pop("types"))
            fields["notes"] = None if notes == Notes() else notes
        case Ended() | Reply():
            fields = changed("result", holder.result, holder.types)
        case StartChild():
            fields = changed("input", holder.input, holder.types)
        case Letter():
            fields = changed("payload", holder.payload, holder.types)
        case Received() | Send() | WriteDeadLetter() if holder.letter:
            fields = {"letter": with_values(holder.letter, change)}
        case Answer():
            fields = {"reply": with_values(holder.reply, change)}
        case Saved():
            fields = changed("data", holder.data, holder.types)
            fields["signals"] = tuple(with_values(each, change) for each in holder.signals)
    return replace(holder, **fields)


def with_loaded(holder: _Holder, loaded: Mapping[Reference, bytes | None]) -> _Holder:
    return with_values(holder, lambda json, types: restored(json, types, loaded))
