"""Users' values as timelines show them: plain JSON, with every digit, and no more than a screenful."""

from decimal import Decimal
from typing import Any

import msgspec

from headrace.model.letters import SHOWN_BYTES


def _number(text: str) -> float | Decimal:
    value = float(text)
    return value if Decimal(repr(value)) == Decimal(text) else Decimal(text)


decode_exactly = msgspec.json.Decoder(float_hook=_number).decode
# It writes what `shown` gives with the digits that were stored.
encode_exactly = msgspec.json.Encoder(decimal_format="number").encode


def shown(data: bytes | msgspec.Raw) -> tuple[Any, str | None]:
    """The value, or else None and the start of its JSON. A number that no float holds exactly is a Decimal."""
    try:
        if len(data) <= SHOWN_BYTES:
            return decode_exactly(data), None
    except (msgspec.DecodeError, ArithmeticError):
        pass
    return None, bytes(memoryview(data)[:SHOWN_BYTES]).decode(errors="ignore")
