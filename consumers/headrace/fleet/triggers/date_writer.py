"""Storing what row events do to their dates, within each workspace's cap."""

from collections.abc import Container, Sequence

from headrace.engine.rules.row_dates import DateChange, Outcome, follow
from headrace.model.features import Feature
from headrace.model.row_dates import RowDate
from headrace.model.runs import Stamps
from headrace.store.row_dates import RowDates
from headrace.store.schema import grouped
from headrace.store.store import Store

_COUNT_EVERY_MS = 1000
# Counting takes longer the more there are, so it is done less often: every 20 s for a million.
_DATES_PER_MS = 50
_COUNTS_KEPT = 10_000


class DateWriter:
    def __init__(self, store: Store, stamps: Stamps, features: Container[str], cap: int) -> None:
        self._now = store.now
        self._dates = RowDates(store.database)
        self._stamps = stamps
        self._features = features
        self._cap = cap
        # By workspace, until when its count is trusted, and the count with this worker's own changes since.
        self._counts: dict[str, list[int]] = {}

    async def write(self, changes: Sequence[DateChange]) -> list[Outcome | None]:
        """Store these changes, and return each one's outcome. A date that another lane writes first is read again."""
        outcomes: list[Outcome | None] = [None] * len(changes)
        left = grouped((change.date.key, position) for position, change in enumerate(changes))
        revision = self._stamps.next(self._now())
        while left:
            stored, unreadable = await self._dates.get(left)
            writes: list[tuple[RowDate | None, RowDate]] = []
            for key, positions in left.items():
                old = date = stored.get(key)
                if key in unreadable or (old is not None and old.revision == revision):
                    continue
                for position in positions:
                    date, outcomes[position] = await self._follow(date, changes[position])
                if date is not None and date is not old:
                    date.revision = revision
                    writes.append((old, date))
            if await self._dates.write(writes):
                break
            left = {date.key: left[date.key] for _, date in writes}
            # They include changes that were not stored.
            for _, date in writes:
                self._counts.pop(date.workspace, None)
        return outcomes

    async def _follow(self, old: RowDate | None, change: DateChange) -> tuple[RowDate | None, Outcome | None]:
        if old is None and Feature.ROW_DATES not in self._features:
            return None, "upgrading" if change.verdict == "set" else None
        workspace, was_pending = change.date.workspace, old is not None and (old.due is not None or old.placed)
        has_room = was_pending or change.verdict != "set" or await self._count(workspace) < self._cap
        new, outcome = follow(old, change, self._now(), has_room=has_room)
        if count := self._counts.get(workspace):
            count[1] += (new.due is not None or new.placed) - was_pending
        # Most of a table's rows have no date to come, and a backfill need not leave a trace of each.
        return None if old is None and change.is_backfill and new.due is None else new, outcome

    async def _count(self, workspace: str) -> int:
        count = self._counts.get(workspace)
        if count is None or count[0] <= self._now():
            if len(self._counts) >= _COUNTS_KEPT:
                self._counts.clear()
            stored = await self._dates.count(workspace, self._cap)
            count = self._counts[workspace] = [self._now() + max(_COUNT_EVERY_MS, stored // _DATES_PER_MS), stored]
        return count[1]
