"""Telling encrypted data from plain, which even a process with no keys must do."""

import base64
from contextlib import suppress

from headrace.model.errors import Unavailable

# No UTF-8 has the first byte, so the mark may also follow readable JSON. The second is the form's number.
MARK = b"\xff\x01"
_TEXT_MARK = "\uffff"
# What is shown for a value or a text that cannot be decrypted.
HIDDEN = "(encrypted)"
AWAITS_KEY = "a worker whose `encryption.keys` can decrypt it"
NO_KEY = "it is encrypted, and `encryption.keys` here has no key that opens it"


class KeyMissing(Unavailable):
    """Something is encrypted under a key that this process cannot get."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} cannot be read: {NO_KEY}")


def is_encrypted(data: object) -> bool:
    return isinstance(data, bytes) and data.find(MARK) >= 0


def decrypted(data: bytes, what: str) -> bytes:
    """Return what was read if it has been decrypted, or never was encrypted. Otherwise raise KeyMissing."""
    if is_encrypted(data):
        raise KeyMissing(what)
    return data


def shown_json(data: bytes) -> bytes:
    """JSON to show for a stored value, even if it could not be decrypted."""
    return f'"{HIDDEN}"'.encode() if is_encrypted(data) else data


def split(data: bytes) -> tuple[bytes, bytes]:
    """The readable JSON, if any, and the encrypted rest."""
    readable, mark, rest = data.partition(MARK)
    return readable, mark + rest


def as_text(data: bytes) -> str:
    """The form for a field that must stay text, so that a process with no key can decode its document."""
    return _TEXT_MARK + base64.b64encode(data).decode()


def from_text(text: object) -> bytes | None:
    if isinstance(text, str) and text.startswith(_TEXT_MARK):
        with suppress(ValueError):
            return data if (data := base64.b64decode(text[1:])).startswith(MARK) else None
    return None


def shown_text(text: str | None) -> str | None:
    return text if from_text(text) is None else HIDDEN
