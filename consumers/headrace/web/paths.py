"""Names in URLs. Routing sees the path as it was sent, so an escaped slash never divides it."""

from urllib.parse import quote, unquote_to_bytes

from headrace.model.errors import BadInput, Code
from headrace.model.payloads import check_name

API = "/api/v1"
# Browsers fold "." and ".." away even when they are escaped. Encoders escape a comma, so a bare one is free to use.
_DOTS = {".,": ".", "..,": ".."}


def from_segment(segment: str, what: str) -> str:
    try:
        name = _DOTS.get(segment) or unquote_to_bytes(segment.encode("latin-1")).decode()
    except UnicodeDecodeError:
        raise BadInput(Code.INVALID_MESSAGE, f"{what} is not valid UTF-8") from None
    return check_name(name, what)


def to_segment(name: str) -> str:
    return f"{name}," if name in (".", "..") else quote(name, safe="")
