"""When a flow's `row_date` triggers change, its old dates go, and the workspace's rows are read for new ones."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing

import msgspec
from msgspec import Raw

from headrace.broker.ports import Broker
from headrace.engine.rules.flow_rows import listeners_of
from headrace.fleet.effects.dead_letters import send_surely
from headrace.fleet.flows.rows import RowSteps
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.runtime.tasks import Tasks
from headrace.model import records
from headrace.model.bson_json import as_text, plain
from headrace.model.controls import FLOWS
from headrace.model.errors import HeadraceError
from headrace.model.field_types import field_types
from headrace.model.flows import FlowEntry
from headrace.model.logs import log
from headrace.model.messages import Row, RowMessage
from headrace.model.records import Outgoing
from headrace.model.runs import Stamps
from headrace.model.topics import ROWS_BATCH
from headrace.sdk.triggers import OnRowDate
from headrace.store.database import Document
from headrace.store.row_dates import RowDates
from headrace.store.store import Store

LOOK_SECONDS = 1
_WORKSPACES_AT_ONCE = 16
_MESSAGE_BYTES = 500_000
# By then every lane follows the new triggers, so an edit that the reading misses is not missed there.
_IN_FORCE_SECONDS = 0.5
# An old date may have been due and not yet fired. If it was fired, its run's id keeps it from running twice.
_OVERLAP_MS = 5000
_AGAIN_MS = 60_000


class FlowDates:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        tasks: Tasks,
        stamps: Stamps,
        share: ChoreShare,
        policy: PolicyCache,
        flows: FlowDirectory,
        rows: RowSteps,
    ) -> None:
        self._store = store
        self._broker = broker
        self._tasks = tasks
        self._stamps = stamps
        self._share = share
        self._policy = policy
        self._flows = flows
        self._rows = rows
        self._busy: dict[str, asyncio.Task[None]] = {}

    async def look(self) -> None:
        if not self._share.includes("flow-dates"):
            return
        await self._policy.refresh(5000)
        if not self._flows.has_any:
            return
        self._busy = {workspace: task for workspace, task in self._busy.items() if not task.done()}
        if (room := _WORKSPACES_AT_ONCE - len(self._busy)) and (
            found := await self._store.flows.undated(self._busy, room)
        ):
            # Its publisher may have died before it told the workers.
            await self._store.controls.set({FLOWS: {"revision": self._stamps.next(self._store.now())}})
            for workspace, entry in {each.workspace: each for each in found}.items():
                self._busy[workspace] = self._tasks.spawn(self._renew(entry))

    def stop(self) -> None:
        for task in self._busy.values():
            task.cancel()

    async def _renew(self, entry: FlowEntry) -> None:
        """After a crash it begins again, which changes no date that it has set."""
        await asyncio.sleep(_IN_FORCE_SECONDS)
        ids, again = {"workspace": entry.workspace, "workflow": entry.name}, None
        try:
            await RowDates(self._store.database).remove_of_flow(entry.workspace, entry.name, str(entry.dates_since))
            fields: dict[str, set[str]] = {}
            for each in listeners_of(entry.name, entry.outline, entry.disabled, entry.dates_since):
                if isinstance(each.trigger, OnRowDate):
                    fields.setdefault(each.trigger.worksheet, set()).add(each.trigger.field)
            for worksheet, its in fields.items():
                await self._read(entry, worksheet, sorted(its))
        except (HeadraceError, ValueError, TypeError, LookupError) as error:
            log.warning("row_date.not_renewed", **ids, why=str(error), outcome="it is tried again in a minute")
            again = self._store.now() + _AGAIN_MS
        await self._store.flows.note_dated(entry, again)

    async def _read(self, entry: FlowEntry, worksheet: str, fields: Sequence[str]) -> None:
        headers, at = {records.WORKFLOW: entry.name.encode()}, entry.dates_since - _OVERLAP_MS
        async with aclosing(self._rows.having(entry.workspace, worksheet, fields)) as pages:
            async for page in pages:
                now = await self._store.flows.entry(entry.workspace, entry.name)
                if now is None or now.dates_since != entry.dates_since:
                    return
                # The lane makes a dead letter of a row that it cannot take.
                parts = (
                    RowMessage(workspace=entry.workspace, worksheet=worksheet, rows=[], existing=each)
                    for each in _parts(page)
                )
                key = f"{entry.workspace}/{worksheet}".encode()
                outgoing = [Outgoing(ROWS_BATCH, key, msgspec.json.encode(each), dict(headers), at) for each in parts]
                if refused := await send_surely(self._broker, outgoing):
                    ids = {"workspace": entry.workspace, "workflow": entry.name, "worksheet": worksheet}
                    log.warning("row_date.not_set", **ids, reason="too_large", why=f"Kafka refused {len(refused)} rows")


def _parts(page: Sequence[Document]) -> Iterator[list[Raw]]:
    part: list[Raw] = []
    size = 0
    for row in page:
        image = Raw(msgspec.json.encode(plain(row)))
        types = field_types(row, None, len(image))
        data = msgspec.json.encode(Row(row_id=as_text(row["_id"]), event="created", row=image, field_types=types))
        if part and size + len(data) > _MESSAGE_BYTES:
            yield part
            part, size = [], 0
        part.append(Raw(data))
        size += len(data)
    if part:
        yield part
