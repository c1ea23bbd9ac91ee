"""Heads: storing them, and passing them from owner to owner."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from headrace.model.errors import HeadraceError
from headrace.model.runs import Head, Ongoing, Status, Unclaim, scoped, unscoped
from headrace.store import transitions
from headrace.store.database import Database, Document, is_missing_index
from headrace.store.decoding import decode
from headrace.store.large import fill_in
from headrace.store.names import Names
from headrace.store.schema import ANY_NAME, RUNS, any_of, from_document, grouped, is_newer, to_document
from headrace.store.transition_kinds import HeadUpdate, update_heads
from headrace.store.unreadable import report_unreadable

_CLAIMABLE = {"$in": [status.value for status in transitions.CLAIM.before]}
_UNCLAIMS = {status: row for row in (transitions.FINISH, transitions.WAIT, transitions.YIELD) for status in row.after}
_FIELDS = tuple(name for name in Head.__struct_encode_fields__ if name != "_id")


class Stored(NamedTuple):
    """The heads that an insert made, and by key why MongoDB refused others. The rest existed already."""

    fresh: list[Head]
    refused: dict[str, str]
    # The keys of the fresh heads that were there already, and may have changed since.
    repeated: Collection[str] = ()


class Heads:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def insert(self, heads: Sequence[Head]) -> Stored:
        """Store new heads. A duplicate with the same `order` is this write's own first try, and counts as fresh."""
        outcome = await self._database.insert(RUNS, to_document(heads))
        if not outcome.duplicates and not outcome.refused:
            return Stored(list(heads), {})
        stored = await self.peek([heads[index].key for index in outcome.duplicates], ("order",))
        foreign = {i for i in outcome.duplicates if stored.get(heads[i].key, {}).get("order") != heads[i].order}
        fresh = [head for index, head in enumerate(heads) if index not in foreign and index not in outcome.refused]
        refused = {heads[index].key: why for index, why in outcome.refused.items()}
        return Stored(fresh, refused, {heads[index].key for index in outcome.duplicates if index not in foreign})

    async def get(self, key: str) -> Head | None:
        found = await self._database.find(RUNS, {"_id": key})
        return decode(RUNS, found[0], Head) if found and "deleted" not in found[0] else None

    async def read(self, keys: Collection[str]) -> tuple[dict[str, Head], list[str]]:
        """The heads that exist, and apart from them the keys of those in a newer format.

        A large input is left empty, and counted in `size`, until `fill_inputs`.
        """
        found = await self._database.find(RUNS, {"_id": any_of(keys)}, fields=_FIELDS, spare="input")
        return {head.key: head for head in _heads(found)}, [each["_id"] for each in found if is_newer(each)]

    async def waiting(self, keys: Collection[str]) -> list[Head]:
        """Those of these runs that wait, and have had an owner. Inputs are as from `read`."""
        if not keys:
            return []
        where = {"_id": any_of(keys), "status": Status.WAITING.value, "epoch": {"$gt": 0}}
        return _heads(await self._database.find(RUNS, where, fields=_FIELDS, spare="input"))

    async def fill_inputs(self, heads: Sequence[Head]) -> None:
        """Read the large inputs that `read` and `parked` left empty."""
        spared = [(head, {"_id": head.key, "input": head.size}) for head in heads if not head.input]
        await fill_in(self._database, RUNS, "input", [document for _, document in spared])
        for head, document in spared:
            head.input = data if isinstance(data := document.get("input"), bytes) else b""
            head.types = str(document.get("types", head.types))

    async def peek(self, keys: Collection[str], fields: Sequence[str]) -> dict[str, Document]:
        """Read only these fields of the heads that exist, by key."""
        if not keys:
            return {}
        found = await self._database.find(RUNS, {"_id": any_of(keys)}, fields=fields)
        return {document["_id"]: document for document in found}

    async def in_place_of(self, key: str) -> str:
        """The key of the run that has taken a merged start's place. Any other run's is its own."""
        while run_id := (await self.peek([key], ("merged_into",))).get(key, {}).get("merged_into"):
            key = scoped(unscoped(key)[0], run_id)
        return key

    async def tombstones(self, keys: Collection[str]) -> set[str]:
        """The keys of those runs that have been deleted, and whose ids are still taken."""
        return {key for key, head in (await self.peek(keys, ("deleted",))).items() if "deleted" in head}

    async def claim(self, heads: Sequence[Head], owner: str) -> list[Head]:
        """Become the owner of these runs. Returns the heads that were won, changed to match what is stored."""
        updates = [
            transitions.CLAIM.update(keys=keys, epoch=epoch, owner=owner)
            for epoch, keys in grouped((head.epoch, head.key) for head in heads).items()
        ]
        matched = await update_heads(self._database, updates)
        transitions.note_claim(heads, owner)
        return list(heads) if matched == len(heads) else await self.still_owned(heads)

    async def still_owned(self, heads: Sequence[Head]) -> list[Head]:
        """The heads whose stored owner and epoch are as given, with their mail counts brought up to date."""
        stored = await self.peek([head.key for head in heads], ("owner", "epoch", "mail"))
        owned = []
        for head in heads:
            now = stored.get(head.key)
            if now and now["epoch"] == head.epoch and now.get("owner") == head.owner:
                head.mail = now["mail"]
                owned.append(head)
        return owned

    async def unclaim(self, unclaims: Sequence[tuple[str, Unclaim]]) -> dict[str, int]:
        """Let go of owned runs. Returns the new mail counts of those that stay owned because mail came for them."""
        now = self._database.now_ms()
        groups = grouped((unclaim, key) for key, unclaim in unclaims)
        matched = await update_heads(self._database, [_unclaiming(*group, now) for group in groups.items()])
        if matched == len(unclaims):
            return {}
        stored = await self.peek([key for key, _ in unclaims], ("epoch", "mail"))
        return {key: stored[key]["mail"] for key, each in unclaims if stored.get(key, {}).get("epoch") == each.epoch}

    async def refund(self, heads: Sequence[Head]) -> None:
        by_epoch = grouped((head.epoch, head.key) for head in heads)
        if updates := [transitions.REFUND.update(keys=keys, epoch=epoch) for epoch, keys in by_epoch.items()]:
            await update_heads(self._database, updates)

    async def set_phase(self, key: str, epoch: int, phase: str) -> None:
        await update_heads(self._database, [transitions.SET_PHASE.update(key=key, epoch=epoch, phase=phase)])

    async def set_waiting_for(self, reasons: Sequence[tuple[Head, str | None]]) -> None:
        """Store what holds up each of these owned runs, or with None that nothing does."""
        updates = [
            transitions.SET_WAITING_FOR.update(key=head.key, epoch=head.epoch, waiting_for=reason)
            if reason
            else transitions.CLEAR_WAITING_FOR.update(key=head.key, epoch=head.epoch)
            for head, reason in reasons
        ]
        await update_heads(self._database, updates)

    async def set_streams(self, heads: Sequence[Head]) -> set[str]:
        """Note that these owned runs have logs of chunks and checkpoints. Returns the keys of those still owned."""
        updates = [transitions.SET_STREAMS.update(key=head.key, epoch=head.epoch) for head in heads]
        if await update_heads(self._database, updates) == len(heads):
            return {head.key for head in heads}
        stored = await self.peek([head.key for head in heads], ("epoch",))
        return {head.key for head in heads if stored.get(head.key, {}).get("epoch") == head.epoch}

    async def set_progress(
        self, ongoing: Sequence[tuple[Head, Ongoing]], tags: Sequence[tuple[Head, tuple[str, ...]]]
    ) -> None:
        """Store what these owned runs are at, and the tags of those."""
        updates = [
            row.update(key=head.key, epoch=head.epoch, **to_document({name: value}))
            for row, name, pairs in (
                (transitions.SET_ONGOING, "ongoing", ongoing),
                (transitions.SET_TAGS, "tags", tags),
            )
            for head, value in pairs
        ]
        await update_heads(self._database, updates)

    async def reruns_of(self, workspace: str, run_id: str, limit: int) -> list[str]:
        """The ids of a run's latest forks and restarts, oldest first."""
        where, sort = {"origin": run_id, "workspace": workspace}, [("order", -1)]
        try:
            found = await self._database.find(RUNS, where, fields=("run_id",), sort=sort, limit=limit, index="origin")
        except HeadraceError as error:
            if is_missing_index(error):
                return []
            raise
        return [document["run_id"] for document in reversed(found) if "run_id" in document]

    async def owned_by(self, owner: str, *, mailed: bool = False) -> list[Document]:
        """The epochs and mail counts of a worker's runs. With `mailed`, only of those that have ever had mail."""
        where = {"owner": owner, "mail": {"$gt": 0}} if mailed else {"owner": owner}
        return await self._database.find(RUNS, where, fields=("epoch", "mail"), index="owned")

    async def owners(self) -> list[str]:
        return await Names(self._database, "owner", {}, "owned").all()

    async def recover(self, owner: str, due: int, suspect_from: int, suspects_due: int | None = None) -> int:
        """Make a dead owner's runs due, and charge each an attempt. From `suspect_from` on they go to quarantine."""
        updates = [
            row.update(owner=owner, due=at, last_trusted=suspect_from - 1)
            for row, at in ((transitions.RECOVER_SUSPECT, suspects_due or due), (transitions.RECOVER, due))
        ]
        return await update_heads(self._database, updates)

    async def hand_back(self, owner: str) -> int:
        """Make due the runs of an owner that is leaving, at no cost to their attempts."""
        update = transitions.HAND_BACK.update(owner=owner, now=self._database.now_ms())
        return await update_heads(self._database, [update])

    async def parked(self, workflow: str, versions: Collection[int], lanes: Collection[str], worker: str) -> list[Head]:
        """Parked runs that this worker may be able to continue, and has not tried. Inputs are as from `read`."""
        where = _parked_elsewhere(lanes, worker) | {"workflow": workflow, "version": {"$in": [None, *versions]}}
        return _heads(await self._database.find(RUNS, where, fields=_FIELDS, limit=200, index="parked", spare="input"))

    async def parked_flows(self, lanes: Collection[str], worker: str) -> list[Head]:
        """As `parked`, for the runs of flows."""
        where = _parked_elsewhere(lanes, worker) | {"workflow": ANY_NAME, "flow": {"$gte": 1}}
        return _heads(await self._database.find(RUNS, where, fields=_FIELDS, limit=200, index="parked", spare="input"))

    def parked_workflows(self, among: Collection[str] | None = None) -> Names:
        where = {} if among is None else {"workflow": {"$in": list(among)}}
        return Names(self._database, "workflow", {"parked.since": {"$gte": 0}, **where}, "parked")

    async def reopen(self, keys: Collection[str], retries: int) -> int:
        """Make failed runs due again, if they have had exactly `retries` so far. So repeating it changes nothing."""
        update = transitions.RETRY.update(keys=list(keys), retries=retries or None, now=self._database.now_ms())
        return await update_heads(self._database, [update])


def _parked_elsewhere(lanes: Collection[str], worker: str) -> Document:
    return {
        "parked.since": {"$gte": 0},
        "parked.by": {"$ne": worker},
        "lane": {"$in": list(lanes)},
        "status": _CLAIMABLE,
    }


def _heads(documents: Sequence[Document]) -> list[Head]:
    heads = []
    for document in documents:
        try:
            if isinstance(size := document.get("input"), int):
                document |= {"input": b"", "size": max(size, document.get("size", 0))}
            if not is_newer(document):
                heads.append(from_document(document, Head))
        except (msgspec.ValidationError, TypeError):
            report_unreadable(RUNS, document["_id"])
    return heads


def _unclaiming(unclaim: Unclaim, keys: list[str], now: int) -> HeadUpdate:
    given: Document = {name: value for name, value in zip(Unclaim._fields, unclaim, strict=True) if value is not None}
    if unclaim.error or unclaim.parked or unclaim.ongoing or unclaim.tags:
        given = to_document(given)
    row = _UNCLAIMS[given.pop("status")]
    if row is transitions.FINISH:
        given["status"], given["now"] = str(unclaim.status), now
    given["keys"], given["next_epoch"] = keys, unclaim.epoch + 1
    return row.update(**given)
