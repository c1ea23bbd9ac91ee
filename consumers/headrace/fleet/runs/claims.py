"""Claiming stored runs: the head first, then a claim in the journal that fences the last owner."""

import asyncio
from collections.abc import Collection, Sequence

from headrace.engine.rules.admission import Policy
from headrace.engine.rules.capacity import Reservation
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runs.output.restoring import Restored, restore
from headrace.fleet.runs.owned import OwnedRuns
from headrace.fleet.runs.warm import Warm
from headrace.fleet.runtime.lease import Lease
from headrace.model.encrypted import AWAITS_KEY, KeyMissing, decrypted
from headrace.model.errors import Code
from headrace.model.journal import Crash, Ended, Page
from headrace.model.large_values import full_size
from headrace.model.runs import Failure, Head, Parked, Status, Unclaim
from headrace.store.journal import claim_draft, draft
from headrace.store.store import Store
from headrace.store.streams import DamagedLog
from headrace.store.workspace_data import delete_late_runs

_UNREADABLE = "a worker that can read its journal"
_UNREADABLE_LOG = "a worker that can read its streams and checkpoints"
_NO_COPY = Failure(Code.RUN_NOT_FOUND.value, "The results that this fork was to reuse are gone; fork its origin again")
_NO_COPY_TO_RETRY = "the results that it was to reuse are gone; fork its origin again"


class _Claim:
    def __init__(self, head: Head, reservation: Reservation) -> None:
        self.head = head
        self.reservation = reservation
        # An owner that let go by itself writes nothing more, so there is nobody to fence off.
        self.fenced = head.left == head.epoch
        self.warm: Warm | None = None
        self.output: Restored | None = None
        self.pages: list[Page] = []
        self.seq = head.base
        self.size = 0
        # The size that there was no room for.
        self.refused = 0
        self.begun = False
        self.waiting_for = _UNREADABLE

    def has_room(self, more_bytes: int) -> bool:
        if not (granted := self.reservation.memory.reserve(self.size + more_bytes)):
            self.refused = self.size + more_bytes
        return granted

    @property
    def lacks_copied_pages(self) -> bool:
        """Whether it is a fork whose journal does not have all of its origin's entries yet."""
        if not self.head.copy_pages or self.head.base or self.warm is not None:
            return False
        written = [page.entries for page in self.pages if page.entries]
        return len(written) < self.head.copy_pages and not (written and type(written[-1][-1]) is Ended)

    def add(self, pages: list[Page]) -> None:
        self.pages += pages
        self.size += sum(page.size_bytes for page in pages)
        self.seq = pages[-1].seq + 1 if pages else self.seq


class Claimer:
    def __init__(self, store: Store, lease: Lease, policy: Policy, runs: OwnedRuns, resumes: ResumeSender) -> None:
        self._store = store
        self._lease = lease
        self._policy = policy
        self._runs = runs
        self._resumes = resumes

    async def claim(
        self, lane: Lane, wanted: Sequence[tuple[Head, Reservation]], asked: Collection[str] = ()
    ) -> list[str]:
        """Begin those that this worker wins, and free the reservations of the rest. Returns the keys that it began."""
        claims: dict[str, _Claim] = {}
        for head, reservation in wanted:
            # A claim after the end of a drain would look like a death.
            if head.key in self._runs.arriving or self._runs.drained:
                lane.free(reservation)
            else:
                self._runs.arriving.add(head.key)
                claims[head.key] = _Claim(head, reservation)
        try:
            if claims:
                await self._take(lane, claims, asked)
        finally:
            self._runs.arriving.difference_update(claims)
            for each in claims.values():
                if not each.begun:
                    lane.free(each.reservation)
                    self._runs.warm.discard(each.warm)
        return [key for key, each in claims.items() if each.begun]

    async def _take(self, lane: Lane, claims: dict[str, _Claim], asked: Collection[str]) -> None:
        store = self._store
        won = await store.heads.claim([each.head for each in claims.values()], await self._lease.renewed())
        if self._policy.erasures and (late := [e for e in won if self._policy.is_erased(e.workspace, e.created)]):
            await delete_late_runs(store.database, late)
            won = [head for head in won if head not in late]
        roomy = [head for head in won if claims[head.key].has_room(head.size)]
        await store.heads.fill_inputs(roomy)
        for head in roomy:
            each = claims[head.key]
            each.warm, each.size = self._runs.warm.take(head), full_size(head.input, head.types)
            if each.warm is not None:
                each.seq, each.size = each.warm.seq, each.warm.size
        ready, unreadable = await self._read_and_fence({head.key: claims[head.key] for head in roomy})
        fenced, ready = ready, []
        for each in fenced:
            try:
                decrypted(each.head.input, "The input")
                if not each.lacks_copied_pages or await self._copy_in(each):
                    ready.append(each)
            except KeyMissing:
                each.waiting_for = AWAITS_KEY
                unreadable.append(each)
        if streaming := [each for each in ready if each.head.streams or (each.warm and each.warm.output)]:
            outcomes = await asyncio.gather(*map(self._restore_output, streaming))
            unreadable += [each for each, is_read in zip(streaming, outcomes, strict=True) if not is_read]
            ready = [each for each in ready if each.output is not None or not each.head.streams]
        await self._give_back([*(each for each in claims.values() if each.refused), *unreadable])

        owned = await store.heads.still_owned([each.head for each in ready])
        unread = await store.inbox.unread([head.key for head in owned], lambda key, size: claims[key].has_room(size))
        waiting: list[Head] = []
        for head in owned:
            each = claims[head.key]
            if each.warm is None or not any(page.entries for page in each.pages):
                each.begun = True
                pages, each.pages, mail = each.pages, [], unread.pop(head.key, None)
                run = self._runs.begin(
                    lane,
                    each.reservation,
                    head,
                    mail,
                    pages,
                    each.seq,
                    each.warm,
                    asked=head.key in asked,
                    output=each.output,
                )
                if run.execution.was_waiting and pages and _died_after(head, pages[-1]):
                    waiting.append(head)
        await store.heads.refund(waiting)

    async def _read_and_fence(self, left: dict[str, _Claim]) -> tuple[list[_Claim], list[_Claim]]:
        """Read each journal to its end and fence it. Returns those that are now this worker's, and the unreadable."""
        journal, claims = self._store.journal, left
        ready: list[_Claim] = []
        unreadable: list[_Claim] = []
        while left:
            seqs = {key: each.seq for key, each in left.items()}
            encrypted: set[str] = set()
            found = await journal.read(seqs, lambda key, size: claims[key].has_room(size), encrypted)
            for key in encrypted:
                left[key].waiting_for = AWAITS_KEY
            unreadable += [each for key, each in left.items() if key not in found and not each.refused]
            for key, pages in found.items():
                left[key].add(pages)
            current = [left[key] for key, pages in found.items() if all(p.epoch < left[key].head.epoch for p in pages)]
            ready += [each for each in current if each.fenced]
            unfenced = [each for each in current if not each.fenced]
            now = self._store.now()
            outcome = await journal.append(
                [claim_draft(each.head.key, each.seq, each.head.epoch, _crash(each.head, now)) for each in unfenced]
            )
            for index, each in enumerate(unfenced):
                if index not in outcome.fenced and index not in outcome.refused:
                    each.seq += 1
                    ready.append(each)
            # The last owner got one more page in: read it, and try the next place.
            left = {unfenced[index].head.key: unfenced[index] for index in sorted(outcome.fenced)}
        return ready, unreadable

    async def _restore_output(self, claim: _Claim) -> bool:
        """Take over the run's log of chunks and checkpoints. False if it cannot be read."""
        if claim.warm is not None and claim.warm.output is not None:
            claim.output = claim.warm.output
            return True
        try:
            claim.output = await restore(self._store.streams, claim.head, claim.pages, fenced=claim.fenced)
        except (KeyMissing, DamagedLog) as error:
            claim.waiting_for = AWAITS_KEY if isinstance(error, KeyMissing) else _UNREADABLE_LOG
            return False
        return True

    async def _copy_in(self, claim: _Claim) -> bool:
        """Append a fork's copied pages, from where its last owner stopped. Returns whether the run may begin."""
        store, head = self._store, claim.head
        while claim.lacks_copied_pages:
            entries = await store.fork_copies.page(head, sum(bool(page.entries) for page in claim.pages))
            entries = entries or [Ended(Status.FAILED, store.now(), failure=_NO_COPY, no_retry=_NO_COPY_TO_RETRY)]
            page = draft(head.key, claim.seq, head.epoch, entries)
            if not claim.has_room(page.bytes) or any(await store.journal.append([page])):
                return False
            claim.add([Page(claim.seq, head.epoch, entries, "saved" in page.document, page.bytes)])
        await store.fork_copies.remove(head)
        return True

    async def _give_back(self, claims: Sequence[_Claim]) -> None:
        """Unclaim runs that cannot begin. One that was too large stores its size, to be claimed when there is room."""
        if not claims:
            return
        unclaims = []
        for each in claims:
            head, now = each.head, self._store.now()
            unclaim = Unclaim(Status.ENQUEUED, head.epoch, None, due=now, size=each.refused)
            if not each.refused:
                parked = Parked.again(head.parked, self._runs.parker, now)
                unclaim = Unclaim(Status.WAITING, head.epoch, None, waiting_for=each.waiting_for, parked=parked)
                self._runs.note_parked(head, each.waiting_for)
            unclaims.append((head.key, unclaim._replace(left=head.epoch + 1 if each.fenced else None)))
        await self._store.heads.unclaim(unclaims)
        for each in claims:
            self._resumes.nudge(each.head.lane, each.head.workspace)


def _crash(head: Head, now: int) -> Crash | None:
    """For a run whose last owner did not let go. Recovery and this claim have each raised the epoch since."""
    if head.attempt == 1:
        return None
    steps = head.ongoing.steps if head.ongoing and head.ongoing.epoch == head.epoch - 2 else ()
    return Crash(now, head.attempt, steps[0].call if steps else "")


def _died_after(head: Head, page: Page) -> bool:
    """Whether the run has lost one owner, and that one wrote this page.

    The next claim finds this claim's own page last, so a run that kills its worker when it wakes is refunded only once.
    """
    return head.attempt == 2 and bool(page.entries) and page.epoch == head.epoch - 2
