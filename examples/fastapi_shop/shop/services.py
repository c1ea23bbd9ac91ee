"""Stand-ins for a warehouse and a payment gateway. Like real ones, they ignore a repeated idempotency key."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal


class CardRefused(Exception):
    pass


@dataclass
class Services:
    reservations: dict[str, int] = field(default_factory=dict)
    charges: dict[str, Decimal] = field(default_factory=dict)
    pages: list[str] = field(default_factory=list)

    def charge(self, token: str, amount: Decimal, key: str) -> str:
        if not token.startswith("tok_"):
            raise CardRefused("the gateway does not know this card")
        self.charges[key] = amount
        return f"ch_{key[:8]}"


@contextmanager
def connect() -> Iterator[Services]:
    yield Services()
