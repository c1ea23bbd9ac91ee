"""Replaying stored open runs against new code, with no step and no write."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from headrace.client.connection import Connection
from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interface import Begin, Close, Loaded
from headrace.engine.replay.letting_go import Handover
from headrace.fleet.runs.containment import contained
from headrace.fleet.runs.users_logs import follow_users_logs
from headrace.model.errors import BadInput
from headrace.model.features import FEATURES
from headrace.model.journal import Ended, Entry, Saved
from headrace.model.payloads import with_types
from headrace.model.runs import OPEN, Head, Status
from headrace.sdk.catalog import Catalog
from headrace.store.listing import Listing
from headrace.store.store import Store


@dataclass(frozen=True)
class Misfit:
    workspace: str
    run_id: str
    workflow: str
    version: int | None
    # What the new code would do to it: "park" or "fail".
    would: str
    reason: str


@dataclass
class Checked:
    replayed: int = 0
    misfits: list[Misfit] = field(default_factory=list)


async def check_open_runs(
    connection: Connection, catalog: Catalog, sample: int, workflow: str | None, workspace: str | None
) -> Checked:
    """Replay up to `sample` runs of each workflow and status: the oldest and the newest."""
    store, checked = connection.store, Checked()
    follow_users_logs()
    await store.database.sync_clock()
    async for key in _sample(Listing(store.database), sample, workflow, workspace):
        head = await store.heads.get(key)
        if head is None or head.status.finished:
            continue
        pages = (await store.journal.read({key: head.base})).get(key)
        journal = None if pages is None else [entry for page in pages for entry in page.entries]
        checked.replayed += 1
        if (
            problem := ("park", "its journal cannot be read")
            if journal is None
            else await _replay(store, catalog, head, journal)
        ):
            checked.misfits.append(Misfit(head.workspace, head.run_id, head.workflow, head.version, *problem))
    return checked


async def _sample(listing: Listing, size: int, workflow: str | None, workspace: str | None) -> AsyncIterator[str]:
    for name in [workflow] if workflow else await listing.workflows(workspace).all():
        for status in OPEN:
            for key in await listing.oldest_and_newest(workspace, name, status, size):
                yield key


async def _replay(store: Store, catalog: Catalog, head: Head, journal: list[Entry]) -> tuple[str, str] | None:
    # Neither its lost owners nor its start time have to do with the code.
    head = replace(head, attempt=1, not_before=None, deadline=2**62, parked=None)
    execution, now = Execution(catalog, 1, head, FEATURES, muted=True), store.now()
    decision = contained(execution, Begin(journal), now)
    while decision.needs is not None:
        decision = contained(execution, Loaded(await store.load(head.key, decision.needs)), now)
    unclaim = execution.unclaim(Handover(False, 0, ""), now)
    contained(execution, Close(), now)
    if unclaim.parked is not None:
        return "park", str(unclaim.waiting_for)
    ending = next((entry for entry in decision.entries if isinstance(entry, Ended)), None)
    # A run that is about to get its turn may be about to fail on the old code too.
    if ending and ending.status is Status.FAILED and ending.failure and head.status is Status.WAITING:
        return "fail", ending.failure.message
    saved = next((entry for entry in reversed(journal) if isinstance(entry, Saved)), None)
    definition = catalog.find(head.workflow, None)
    if saved and saved.entity and definition and definition.is_entity:
        try:
            definition.shape.load(with_types(saved.data, saved.types))
        except BadInput as error:
            return "park", f"the saved state does not fit: {error.message}"
    return None
