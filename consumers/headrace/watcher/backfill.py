"""`headrace watch --backfill`: sends the rows that exist already, for date triggers alone."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from headrace.broker.ports import Broker
from headrace.model import payloads
from headrace.model.errors import BadInput
from headrace.model.features import Feature
from headrace.model.field_types import if_room
from headrace.model.logs import log
from headrace.model.messages import Row, RowMessage, encode_message
from headrace.model.records import Outgoing, SendFailure
from headrace.model.topics import ROWS_BATCH
from headrace.store.change_feed import Change, ChangeFeed
from headrace.store.database import Database
from headrace.store.schema import grouped
from headrace.store.workers import Workers, shared_features
from headrace.watcher.events import RowEvents, check_images

_MESSAGE_ROWS = 500
_MESSAGE_BYTES = 500_000
# A write is stamped before it can be read. Rows count as this much older than their reading, so any such write wins.
_MARGIN_MS = 60_000
_GONE_AFTER_MS = 60_000
_RETRY_SECONDS = 1
_LOGGED_ROWS = 100


class Backfill:
    def __init__(self, collection: str, feed: ChangeFeed, events: RowEvents, broker: Broker) -> None:
        self._collection = collection
        self._feed = feed
        self._events = events
        self._broker = broker
        self._log = log.bind(collection=collection)
        self._sent = self._skipped = 0

    async def run(self) -> None:
        """Call it once the collection is followed, so that no change falls between the two."""
        self._log.info("backfill_started")
        async for changes, read_at in self._feed.existing(self._collection):
            rows = grouped(filter(None, map(self._row, changes)))
            await self._deliver([part for name, its in rows.items() for part in _parts(name, its)], read_at)
        self._log.info("backfill_done", rows=self._sent, skipped=self._skipped)

    def _row(self, change: Change) -> tuple[str, tuple[str, Raw]] | None:
        try:
            workspace = payloads.check_name(self._events.workspace(change), "the workspace")
            check_images(change)
            row_id = payloads.check_name(change.row_id, "`_id`")
            types = if_room(change.types, len(image := Raw(msgspec.json.encode(change.row))))
            data = msgspec.json.encode(Row(row_id=row_id, event="created", row=image, field_types=types))
            payloads.check_limits(data, "the row", envelope=1)
        except BadInput as error:
            self._skip(change.row_id, error.message)
            return None
        return workspace, (row_id, Raw(data))

    async def _deliver(self, parts: Sequence[tuple[str, list[tuple[str, Raw]]]], read_at: int) -> None:
        waiting, too_large = [], []
        for workspace, rows in parts:
            # `rows` is empty, so that a worker which does not know `existing` finds nothing to fire.
            message = RowMessage(
                workspace=workspace, worksheet=self._collection, rows=[], existing=[data for _, data in rows]
            )
            key = f"{workspace}/{self._collection}/{rows[0][0]}".encode()
            try:
                waiting.append((Outgoing(ROWS_BATCH, key, encode_message(message), None, read_at - _MARGIN_MS), rows))
            except BadInput:
                too_large += rows
        while waiting:
            outcomes = await self._broker.send([record for record, _ in waiting])
            tried, waiting = waiting, []
            for (record, rows), outcome in zip(tried, outcomes, strict=True):
                if not isinstance(outcome, SendFailure):
                    self._sent += len(rows)
                elif outcome.too_large:
                    too_large += rows
                else:
                    waiting.append((record, rows))
                    cause = outcome.reason
            if waiting:
                self._log.warning("watch_send_failed", cause=cause, waiting=len(waiting), action="retrying")
                await asyncio.sleep(_RETRY_SECONDS)
        for row_id, _ in too_large:
            self._skip(row_id, "its message is too large for Kafka")

    def _skip(self, row_id: str, why: str) -> None:
        self._skipped += 1
        if self._skipped <= _LOGGED_ROWS:
            self._log.warning("backfill_row_skipped", row_id=row_id[:256], why=why)


async def wait_for_upgrade(database: Database) -> None:
    """A worker of an earlier release would read the rows and set nothing."""
    said = False
    while True:
        await database.sync_clock()
        live = [each for each in await Workers(database).all() if each["expires"] > database.now_ms() - _GONE_AFTER_MS]
        if Feature.ROW_DATES in shared_features(live):
            return
        if not said:
            log.warning("backfill_waiting", why="a worker of an earlier release is alive", remedy="finish the upgrade")
        said = True
        await asyncio.sleep(_RETRY_SECONDS)


def _parts(workspace: str, rows: Sequence[tuple[str, Raw]]) -> list[tuple[str, list[tuple[str, Raw]]]]:
    parts: list[list[tuple[str, Raw]]] = []
    size = 0
    for row in rows:
        if not parts or len(parts[-1]) == _MESSAGE_ROWS or size + len(row[1]) > _MESSAGE_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(row)
        size += len(row[1])
    return [(workspace, part) for part in parts]
