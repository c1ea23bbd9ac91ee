"""Shapes that several operations answer in."""

import base64
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from headrace.model.errors import BadInput, Code

Item = TypeVar("Item")
MAX_PAGE = 1000
_REASONS_KEPT = 100


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: list[Item]
    # None on the last page. A page that is short, or even empty, is not the last if it has a cursor.
    cursor: str | None = None


class Paged(Generic[Item]):
    """Iterates over pages, and reads each when it is reached. It holds nothing open, so it may be left at any point."""

    def __init__(self, read: Callable[[str | None], Coroutine[Any, Any, Page[Item]]]) -> None:
        self.read = read
        self._items: deque[Item] = deque()
        self._cursor: str | None = None
        self._has_more = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while not self._items:
            if not self._has_more:
                raise StopAsyncIteration
            page = await self.read(self._cursor)
            self._items, self._cursor, self._has_more = deque(page.items), page.cursor, page.cursor is not None
        return self._items.popleft()

    def blocking(self, call: Callable[[Coroutine[Any, Any, Page[Item]]], Page[Item]]) -> Iterator[Item]:
        page = call(self.read(None))
        yield from page.items
        while page.cursor is not None:
            page = call(self.read(page.cursor))
            yield from page.items


@dataclass(frozen=True)
class Refusal:
    """Why a change left one run or dead letter as it was."""

    id: str
    reason: str
    workspace: str | None = None


@dataclass
class BulkResult:
    """What a change of many things came to."""

    done: int = 0
    # Nothing was left to do for these.
    skipped: int = 0
    refused: int = 0
    # Only the first hundred refusals are listed.
    refusals: list[Refusal] = field(default_factory=list)

    def refuse(self, refusal: Refusal) -> None:
        self.refused += 1
        if len(self.refusals) < _REASONS_KEPT:
            self.refusals.append(refusal)


@dataclass(frozen=True)
class Counted:
    count: int
    # Given to a bulk change, it keeps that to what was counted here.
    bound: str


# A callback that is given how many more items have been dealt with.
Progress = Callable[[int], None]


def no_progress(_: int) -> None:
    pass


def check_limit(limit: int) -> int:
    if not 1 <= limit <= MAX_PAGE:
        raise BadInput(Code.LIMIT_EXCEEDED, f"`limit` must be from 1 to {MAX_PAGE}, not {limit}")
    return limit


def check_search(search: str | None) -> None:
    if search is not None and not isinstance(search, str):
        raise BadInput(Code.INVALID_INPUT, f"`search` must be text, and not a {type(search).__name__}")


def to_cursor(position: str) -> str:
    return base64.b16encode(position.encode()).decode().lower()


def from_cursor(cursor: str) -> str:
    try:
        return base64.b16decode(cursor, casefold=True).decode()
    except ValueError:
        raise BadInput(Code.INVALID_INPUT, "`cursor` is not one that an earlier page gave") from None
