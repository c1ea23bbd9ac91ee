"""Mail for runs that no worker will read it for: those that have finished or been merged, or have never been owned."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.large_values import references_of
from headrace.model.letters import RUN_FINISHED, Delivery, Letter, Reply
from headrace.model.runs import CANCELLED, FINISHED, Failure, Stamps, Status, scoped, unscoped
from headrace.plumbing.batching import Batched
from headrace.store.inbox import mail_id
from headrace.store.large import no_room
from headrace.store.store import Store


class UnattendedMail:
    def __init__(self, store: Store, tasks: Tasks, stamps: Stamps, dead_letters: DeadLetters) -> None:
        self._store = store
        self._stamps = stamps
        self._dead_letters = dead_letters
        # Batched apart from deliveries, because it may have to wait for Kafka.
        self._attend = Batched(tasks, self._attend_to)

    async def attend(self, keys: Collection[str]) -> None:
        """Cancel those of these runs that have a cancel and have not started; refuse the mail of the finished."""
        if keys:
            await self._attend(list(keys))

    async def _attend_to(self, keys: list[str]) -> None:
        store = self._store
        unread = await store.inbox.unread(list(dict.fromkeys(keys)), no_room)
        cancelled = [key for key, page in unread.items() if any(each.kind == "cancel" for each in page.letters)]
        if cancelled:
            await store.held.cancel(cancelled, CANCELLED, then_due=False)
        heads = await store.heads.peek(unread, ("status", "deleted", "merged_into"))
        if merged := {key: head["merged_into"] for key, head in heads.items() if "merged_into" in head}:
            await self._pass_on(merged)
        finished = {
            key: Status(head["status"])
            for key, head in heads.items()
            if head.get("status") in FINISHED and key not in merged
        }
        await self.refuse(finished, {key for key, head in heads.items() if "deleted" in head})

    async def _pass_on(self, merged: dict[str, str]) -> None:
        """Send merged starts' signals to the runs that took their place. A cancel comes too late, and spares those."""
        store, inbox = self._store, self._store.inbox
        while letters := [(key, e) for key, page in (await inbox.unread(merged)).items() for e in page.letters]:
            deliveries = []
            for key, letter in letters:
                workspace, run_id = unscoped(key)
                if letter.kind == "signal":
                    # Two starts may have been sent signals with one id.
                    moved = replace(letter, id=f"{letter.id}@{run_id}")
                    deliveries.append(Delivery(scoped(workspace, merged[key]), moved))
                    await store.values.copy(key, deliveries[-1].key, references_of(letter))
            signals = [each for each in letters if each[1].kind == "signal"]
            refused = await inbox.insert(deliveries, self._stamps) if deliveries else {}
            if targets := list(dict.fromkeys(each.key for each in deliveries)):
                await inbox.ring(targets)
                await self._attend_to(targets)
            unwanted = [each for each in letters if each[1].kind != "signal"] + [signals[index] for index in refused]
            await self.turn_away(unwanted, RUN_FINISHED)
            await inbox.settle([mail_id(key, letter.dedupe_id) for key, letter in signals], [])

    async def refuse(self, statuses: dict[str, Status], deleted: Collection[str] = ()) -> None:
        """Empty the inboxes of finished runs. A failed run keeps children's results and callbacks, for a retry."""
        unread = await self._store.inbox.unread(statuses)
        while unread:
            letters = [(key, letter) for key, page in unread.items() for letter in page.letters]
            failed = {key for key in unread if statuses[key] == Status.FAILED and key not in deleted}
            unwanted = [(key, each) for key, each in letters if key not in failed or not _is_for_a_retry(each)]
            await self.turn_away(unwanted, RUN_FINISHED, deleted)
            # A page of nothing but callbacks that are kept would be read for ever.
            stuck = {key for key, each in letters if each.request} - {key for key, _ in unwanted}
            more = [key for key, page in unread.items() if (page.more or page.has_aside) and key not in stuck]
            unread = await self._store.inbox.unread(more, messages_only=True)

    async def turn_away(
        self, letters: Sequence[tuple[str, Letter]], why: Failure, deleted: Collection[str] = ()
    ) -> None:
        """Take letters out of their inboxes unread.

        An update's caller is told why. A signal has no caller, so it becomes a dead letter. So does any letter that
        found no run, since its run id may be a typo. Mail for a `deleted` run leaves no copy.
        """
        kinds = ("signal",) if why is RUN_FINISHED else ("signal", "update", "cancel")
        dead = [
            (key, letter)
            for key, letter in letters
            if letter.kind in kinds and not letter.reminder and key not in deleted
        ]
        await self._dead_letters.write([self._dead_letters.of_letter(key, letter, why) for key, letter in dead])
        if why is RUN_FINISHED:
            await self._store.shown_mail.note_refused((key, letter, why) for key, letter in dead)
        ids = [(mail_id(key, letter.dedupe_id), letter.kind) for key, letter in letters]
        await self._store.inbox.settle(
            [identity for identity, kind in ids if kind != "update"],
            [(identity, Reply(failure=why)) for identity, kind in ids if kind == "update"],
        )


def _is_for_a_retry(letter: Letter) -> bool:
    """Neither could be redriven from a dead letter."""
    return letter.kind == "child" or letter.request is not None
