"""Reading names a page at a time, since users can make any number of them."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from headrace.store.database import Database, Filter
from headrace.store.schema import RUNS

NAMES_AT_ONCE = 1000


class Names(NamedTuple):
    """The values that one field has among the heads that match. The index must lead to that field."""

    database: Database
    field: str
    where: Filter
    index_name: str

    async def first(self, limit: int = NAMES_AT_ONCE, after: str = "") -> list[str]:
        return await self.database.distinct(
            RUNS, self.field, self.where, limit=limit, after=after, index=self.index_name
        )

    async def search(self, text: str | None, limit: int, after: str = "") -> list[str]:
        """The first names that hold this text. No index helps with that, so all of them may be read."""
        if text is None:
            return await self.first(limit, after)
        found: list[str] = []
        async for page in self.pages(after):
            found += [name for name in page if holds(name, text)]
            if len(found) >= limit:
                break
        return found[:limit]

    async def pages(self, after: str = "") -> AsyncIterator[list[str]]:
        while page := await self.first(NAMES_AT_ONCE, after):
            yield page
            if len(page) < NAMES_AT_ONCE:
                return
            after = page[-1]

    async def all(self) -> list[str]:
        """Read every name. Use it only where users do not decide how many there are, as for lanes and workers."""
        return [name async for page in self.pages() for name in page]


def holds(name: str, text: str | None) -> bool:
    """Whether a search finds this name: by any part of it, in any letter case."""
    return text is None or text.strip().casefold() in name.casefold()
