"""A callback's payload: read from a request's body, and checked against its hook's schema."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID

from headrace.client.hook_forms import FORM_TYPES, form_payload
from headrace.client.shown import decode_exactly
from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.sdk.values.hints import hint_of

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_WHAT = "the callback's payload"
_FAULTS_NAMED = 5
# These are checked as the workflow will read them, which takes more than their standards allow.
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID, "decimal": Decimal}
_UNCHECKED_FORMATS = ("email", "uri", "regex", "ipv4", "ipv6")


def check(payload: bytes, schema: str) -> None:
    """Raise BadInput if the JSON does not fit."""
    value = payloads.decode(payload)
    if (validator := _validator(schema)) is None or validator.is_valid(value):
        return
    faults = (
        f"{'.'.join(map(str, fault.instance_path))}: {fault.message}".removeprefix(": ")[:300]
        for fault in islice(validator.iter_errors(value), _FAULTS_NAMED)
    )
    raise BadInput(Code.INVALID_INPUT, f"{_WHAT} is not valid: {'; '.join(faults)}")


def payload_of(body: bytes, content_type: str, schema: str) -> bytes:
    """The JSON that a body stands for: the first reading of it that fits the schema."""
    first_error: BadInput | None = None
    for payload in _readings(body, content_type, schema):
        try:
            check(payload, schema)
        except BadInput as error:
            first_error = first_error or error
        else:
            return payload
    assert first_error is not None
    raise first_error


def input_of(body: bytes, content_type: str, schema: dict[str, Any]) -> bytes:
    """The JSON that a webhook's body stands for. The schema only says how to read a form."""
    payload = next(_readings(body, content_type, payloads.encode(schema, "the schema").decode()))
    if payload == payloads.NULL and body and _json_or_none(body) is None:
        raise BadInput(Code.INVALID_INPUT, "the body must be JSON, a form, or text in UTF-8")
    return payload


def exact_json(body: bytes) -> Any:
    """A number that no float holds exactly is a Decimal."""
    try:
        return decode_exactly(_json(body))
    except ArithmeticError:
        raise BadInput(Code.INVALID_JSON, "a number in the body is out of range") from None


def is_json(content_type: str) -> bool:
    kind = content_type.partition(";")[0].strip().lower()
    return kind == "application/json" or kind.endswith("+json")


def _readings(body: bytes, content_type: str, schema: str) -> Iterator[bytes]:
    """Senders often name no type or the wrong one: `curl -d` calls JSON a form, and `fetch` calls it text."""
    kind = content_type.partition(";")[0].strip().lower()
    if not body:
        yield form_payload(b"", "", schema) if kind in FORM_TYPES else payloads.NULL
        yield from (payloads.NULL, b"{}", b'""')
    elif is_json(kind):
        yield _json(body)
    elif kind in FORM_TYPES:
        data = _json_or_none(body)
        yield form_payload(body, content_type, schema) if data is None else data
    else:
        if (data := _json_or_none(body)) is not None:
            yield data
        try:
            yield payloads.encode(body.decode(), "the body, as JSON,")
        except UnicodeDecodeError:
            yield payloads.NULL


def _json(body: bytes) -> bytes:
    data = body.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n")
    payloads.check_limits(data, "the body")
    try:
        payloads.decode(data)
    except UnicodeDecodeError:
        raise BadInput(Code.INVALID_JSON, "the body is not valid UTF-8") from None
    return data


def _json_or_none(body: bytes) -> bytes | None:
    with suppress(BadInput):
        return _json(body)
    return None


@lru_cache(maxsize=256)
def _validator(schema: str) -> "Validator | None":
    """None if there is nothing to check here, or the schema is beyond the library. The workflow checks again."""
    import jsonschema_rs

    formats = {name: _reads_as(kind) for name, kind in (_FORMATS | dict.fromkeys(_UNCHECKED_FORMATS, str)).items()}
    with suppress(ValueError, jsonschema_rs.ReferencingError):
        if schema:
            return jsonschema_rs.validator_for(schema, formats, validate_formats=True, mask="the value", offline=True)
    return None


def _reads_as(kind: Any) -> Callable[[str], bool]:
    def reads(text: str) -> bool:
        try:
            hint_of(kind).validate(text)
        except ValueError:
            return False
        return True

    return reads
