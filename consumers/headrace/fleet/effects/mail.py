"""Delivering mail: into the inbox, then a raise of the head's mail count, which makes a waiting run due."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.errors import Code
from headrace.model.letters import Delivery
from headrace.model.runs import FINISHED, Failure, Stamps, failure
from headrace.plumbing.batching import Batched
from headrace.store.inbox import mail_id
from headrace.store.schema import RUNS
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

_BETWEEN_BATCHES_MS = 50
_NOT_FOUND = Failure(Code.RUN_NOT_FOUND.value, "No run with that id was started within a day")


class _Rung(NamedTuple):
    # Runs that no worker will read mail for: they are finished, or have never been owned.
    unattended: set[str]
    refused: dict[str, str]


class MailDelivery:
    """Stores letters and wakes their runs. A waiting run that this worker has room for is claimed at once."""

    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        stamps: Stamps,
        lease: Lease,
        share: ChoreShare,
        dead_letters: DeadLetters,
        unattended: UnattendedMail,
        resumes: ResumeSender,
        local: LocalRuns,
    ) -> None:
        self._store = store
        self._stamps = stamps
        self._lease = lease
        self._share = share
        self._dead_letters = dead_letters
        self._unattended = unattended
        self._resumes = resumes
        self._local = local
        self._delivering = 0
        self._delivered_at = 0
        # When it last had an update for an entity.
        self.asked_at = 0
        self._post = Batched(tasks, self._insert_and_ring)

    @property
    def busy(self) -> bool:
        """Whether mail is coming in one batch after another."""
        return bool(self._delivering) or self._store.now() - self._delivered_at < _BETWEEN_BATCHES_MS

    async def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """When it returns, every letter is stored and its run knows, or it has been refused."""
        self._delivering += 1
        try:
            rung = await self._post(deliveries)
        finally:
            self._delivering -= 1
            self._delivered_at = self._store.now()
        if rung.refused:
            await self._dead_letters.write(
                [
                    self._dead_letters.of_letter(key, letter, failure(Code.STORE_REFUSED, rung.refused[identity]))
                    for key, letter, *_ in deliveries
                    if (identity := mail_id(key, letter.dedupe_id)) in rung.refused
                ]
            )
        await self._unattended.attend([each.key for each in deliveries if each.key in rung.unattended])

    async def deliver_due(self) -> None:
        """Delayed letters whose time has come, and letters that have waited a day for their run."""
        inbox = self._store.inbox
        while self._share.includes("mail") and (due := await inbox.due()):
            await inbox.show([each for each in due if not each.orphan])
            keys = list(dict.fromkeys(each.key for each in due))
            unattended, missing = await self._ring(keys)
            await self._unattended.attend(sorted(unattended))
            await self._unattended.turn_away(
                [(e.key, e.letter) for e in due if e.orphan and e.key in missing], _NOT_FOUND
            )
            await inbox.look_again(due, missing)

    async def _insert_and_ring(self, deliveries: list[Delivery]) -> _Rung:
        keys = list(dict.fromkeys(each.key for each in deliveries if each.not_before is None))
        away = [key for key in keys if not self._local.has(key)]
        inserting = self._store.inbox.insert(deliveries, self._stamps)
        refused, heads = await asyncio.gather(inserting, self._store.heads.waiting(away))
        # A forced cancel goes down a tree level by level. In the ordinary order it would never catch one that grows.
        forced = {each.key for each in deliveries if each.letter.force}
        if asked := {each.key for each in deliveries if each.letter.kind == "update"}:
            self.asked_at = self._store.now()
        told = await self._tell_owned(keys)
        # A claim reads the inbox, so it takes the place of the ring.
        told.update(await self._local.claim(heads, asked=asked, forced=forced) if heads else ())
        keys = [key for key in keys if key not in told]
        urgent = [key for key in keys if key in forced]
        unattended, missing = await self._ring(keys, urgent) if keys else (set(), [])
        if missing:
            await self._store.inbox.mark_orphans(missing)
        causes = {mail_id(deliveries[i].key, deliveries[i].letter.dedupe_id): why for i, why in refused.items()}
        return _Rung(unattended, causes)

    async def _tell_owned(self, keys: Sequence[str]) -> set[str]:
        """Have the runs that are in memory read their inboxes, and return those that need no ring.

        If a run is still this worker's after the insert, any later owner will read the letter when it claims.
        """
        epochs = {key: epoch for key in keys if (epoch := self._local.notice_letter(key)) is not None}
        heads = await self._store.heads.peek(epochs, ("epoch",))
        return {key for key, head in heads.items() if head.get("epoch") == epochs[key]}

    async def _ring(self, keys: list[str], urgent: Sequence[str] = ()) -> tuple[set[str], list[str]]:
        await self._store.inbox.ring(keys, urgent)
        heads = await self._store.heads.peek(keys, ("status", "owner", "epoch", "mail", "lane", "workspace", "due"))
        unattended = set()
        for key, head in heads.items():
            try:
                if head.get("owner") == self._lease.owner:
                    self._local.notice_mail(key, head["mail"])
                elif "due" in head:
                    self._resumes.nudge(head["lane"], head["workspace"], head["due"])
                if head["status"] in FINISHED or not head["epoch"]:
                    unattended.add(key)
            except (KeyError, TypeError):
                report_unreadable(RUNS, key)
        return unattended, [key for key in keys if key not in heads]
