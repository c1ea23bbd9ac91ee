"""The one place where a test can come between code and the in-memory database or broker."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Operation(Generic[T]):
    name: str  # the protocol's method, or "commit" for a consumer's offsets
    target: str  # the collection or lane, if there is just one
    items: Sequence[Any]  # the documents, updates, filters or records of a write
    effect: Callable[[Sequence[Any]], T]
    writes: bool = False
    # Whether a partial outcome is always a prefix of `items`.
    ordered: bool = True

    def apply(self, items: Sequence[Any] | None = None) -> T:
        """Take effect now, for these items or for all. It may be called any number of times."""
        return self.effect(self.items if items is None else items)


class Interceptable:
    async def around(self, operation: Operation[T]) -> T:
        """Every operation passes through here.

        Override it to sleep (latency), to raise or hang on either side of `apply` (a crash), to apply twice (an
        unknown outcome, a duplicate), or to apply some items first (a partial bulk).
        """
        await asyncio.sleep(0)
        return operation.apply()
