"""Carrying out what a run has journaled for others. Each effect can be repeated without harm."""

import asyncio
from collections.abc import Sequence

from headrace.engine.replay.interface import Waits
from headrace.engine.replay.letting_go import LOCAL_CHILDREN, LOCAL_DEPTH
from headrace.engine.rules.admission import SLOW
from headrace.fleet.effects.dead_letters import DeadLetters
from headrace.fleet.effects.local import LocalRuns
from headrace.fleet.effects.locks import LockManager
from headrace.fleet.effects.mail import MailDelivery
from headrace.fleet.effects.resumes import ResumeSender
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.call_keys import ON_FAILURE
from headrace.model.errors import Code
from headrace.model.journal import (
    Answer,
    CloseHook,
    Consume,
    Entry,
    JoinLock,
    LeaveLock,
    ListForm,
    Phase,
    RetryChild,
    Send,
    StartChild,
    WriteDeadLetter,
)
from headrace.model.large_values import reference_of, references_of
from headrace.model.letters import RUN_FINISHED, Delivery, Letter
from headrace.model.runs import STORED_FORMAT, Failure, Head, Status, child_mark, failure, identity_of, scoped
from headrace.model.topics import ROUTER
from headrace.plumbing.batching import Batched
from headrace.sdk.steps import chain_of
from headrace.store import transitions
from headrace.store.database import Document
from headrace.store.forms import Forms
from headrace.store.inbox import mail_id
from headrace.store.store import Store


class Outbox:
    def __init__(
        self,
        store: Store,
        tasks: Tasks,
        policy: PolicyCache,
        resumes: ResumeSender,
        mail_delivery: MailDelivery,
        lock_manager: LockManager,
        dead_letters: DeadLetters,
        local: LocalRuns,
        flows: FlowDirectory,
    ) -> None:
        self._store = store
        self._policy = policy
        self._resumes = resumes
        self._mail_delivery = mail_delivery
        self._lock_manager = lock_manager
        self._dead_letters = dead_letters
        self._local = local
        self._flows = flows
        self._insert_children = Batched(tasks, self._flush_children)
        self._peek_orders: Batched[str, dict[str, Document]] = Batched(
            tasks, lambda keys: store.heads.peek(keys, ("order",))
        )
        self._list_forms = Batched(tasks, Forms(store.database).show)
        self._close_hooks = Batched(tasks, store.hooks.close)
        self._settle_mail = Batched(tasks, self._flush_settled)

    async def carry_out(self, head: Head, effects: Sequence[Entry], *, repeated: bool) -> bool | None:
        """Carry out one run's effects. Locks go first, so that whoever hears from the run finds them free.

        They are `repeated` if an earlier owner may have carried them out.
        If it joined any locks, returns whether this worker is likely to be the one that grants them.
        """
        lock_is_here = None
        if locks := [each for each in effects if isinstance(each, JoinLock | LeaveLock)]:
            lock_is_here = await self._lock_manager.change(head, locks, not repeated)
        if forms := [(head.key, each.digest) for each in effects if isinstance(each, ListForm)]:
            await self._list_forms(forms)
        if hooks := [(head.key, each.digest) for each in effects if isinstance(each, CloseHook)]:
            await self._close_hooks(hooks)
        mail: list[Delivery] = []
        for effect in effects:
            if isinstance(effect, StartChild | Send) and (references := references_of(effect)):
                await self._store.values.copy(head.key, scoped(head.workspace, effect.run_id), references)
        if children := [each for each in effects if isinstance(each, StartChild)]:
            mail += await self._start_children(head, children)
        for effect in await self._without_strangers(head, effects):
            if isinstance(effect, Send):
                key = scoped(head.workspace, effect.run_id)
                handed = self._local.hand(key, effect.letter) if effect.letter.kind == "child" else None
                # Until the parent's journal has the result, this effect is all that leads to it.
                if handed is None or not await handed:
                    mail.append(Delivery(key, effect.letter, effect.not_before))
            elif isinstance(effect, RetryChild):
                mail += await self._retry_child(head, effect)
        if mail:
            await self._mail_delivery.deliver(mail)
        if dead_letters := [each for each in effects if isinstance(each, WriteDeadLetter)]:
            dead = self._dead_letters
            await dead.write(
                [
                    dead.of_letter(head.key, e.letter, e.failure) if e.letter else dead.of_run(head, e.failure)
                    for e in dead_letters
                ]
            )
            # An entity's journal drops the refusal with its next message.
            await self._store.shown_mail.note_refused(
                (head.key, e.letter, e.failure) for e in dead_letters if e.letter and e.failure != RUN_FINISHED
            )
        if settled := [(head.key, each) for each in effects if isinstance(each, Consume | Answer)]:
            await self._settle_mail(settled)
        if phases := [each.phase for each in effects if isinstance(each, Phase)]:
            await self._store.heads.set_phase(head.key, head.epoch, phases[-1])
        return lock_is_here

    def moved_at(self, head: Head, waits: Waits) -> int:
        """When this worker last passed on a lock that the run waits for, or had an update for any entity."""
        locks = (self._lock_manager.known.granted_at(scoped(head.workspace, key)) for key in waits.locks)
        return self._mail_delivery.asked_at if waits.message else max(locks, default=0)

    async def _without_strangers(self, parent: Head, effects: Sequence[Entry]) -> Sequence[Entry]:
        """Leave out the cancels for runs that are not this one's children, but had taken a child's id before it."""
        cancels = [each for each in effects if isinstance(each, Send) and each.letter.kind == "cancel"]
        if not cancels:
            return effects
        heads = await self._peek_orders([scoped(parent.workspace, each.run_id) for each in cancels])

        def is_own(cancel: Send) -> bool:
            order: str = heads.get(scoped(parent.workspace, cancel.run_id), {}).get("order", "")
            # The letter names the child's whole order, unless an earlier release journaled it.
            return order.endswith(cancel.letter.name or child_mark(parent, cancel.run_id))

        strangers = {id(each) for each in cancels if not is_own(each)}
        return [each for each in effects if id(each) not in strangers]

    async def _start_children(self, parent: Head, starts: Sequence[StartChild]) -> list[Delivery]:
        """Store the children's heads. Returns letters to the parent about awaited ones that could not be started."""
        await self._policy.refresh()
        if self._policy.is_erased(parent.workspace, parent.created):
            return []
        children = [self._child(parent, start) for start in starts]
        local = LOCAL_CHILDREN if parent.depth < LOCAL_DEPTH else 0
        failures = {} if parent.flow is None else await self._find_sub_processes(parent, children, starts)
        if births := [(each, index < local) for index, each in enumerate(children) if each.order not in failures]:
            failures |= await self._insert_children(births)
        failed = [(child, failures[child.order]) for child in children if child.order in failures]
        refused = [(child, why) for child, why in failed if not child.awaited and why.code != Code.ALREADY_EXECUTING]
        await self._dead_letters.write([self._dead_letters.of_run(child, why) for child, why in refused])
        return [
            Delivery(parent.key, Letter("child", child.order, child.run_id, failure=why))
            for child, why in failed
            if child.awaited
        ]

    async def _find_sub_processes(
        self, parent: Head, children: Sequence[Head], starts: Sequence[StartChild]
    ) -> dict[str, Failure]:
        """Tie a flow's children to their flows. Returns, by order, why others may not start."""
        flows, failures = self._flows, {}
        await flows.load([parent.workspace])
        for child, start in zip(children, starts, strict=True):
            if start.call.name == ON_FAILURE:
                continue
            flow, workflow = flows.in_force(parent.workspace, child.workflow), flows.catalog.newest.get(child.workflow)
            if flow is not None and flow.entry.disabled:
                failures[child.order] = failure(Code.WORKFLOW_DISABLED, f"The flow {child.workflow} is disabled")
            elif flow is not None:
                child.flow, child.flow_mark = flow.entry.version, flow.entry.mark
                child.tree = parent.tree or identity_of(parent)
            elif workflow is None or not workflow.offered:
                why = f"There is no flow or offered workflow named {child.workflow}"
                failures[child.order] = failure(Code.UNKNOWN_WORKFLOW, why)
        if failures:
            # An earlier owner may have started it, while the flow was there.
            stored = await self._store.heads.peek([child.key for child in children], ("order",))
            return {order: why for order, why in failures.items() if order not in {e["order"] for e in stored.values()}}
        return failures

    def _child(self, parent: Head, start: StartChild) -> Head:
        child = Head(
            key=scoped(parent.workspace, start.run_id),
            v=STORED_FORMAT,
            workspace=parent.workspace,
            run_id=start.run_id,
            workflow=start.workflow,
            input=bytes(start.input),
            types=start.types,
            size=reference.size if (reference := reference_of(start.types)) else 0,
            order=start.order(parent),
            created=start.at,
            status=Status.UNKNOWN,
            epoch=0,
            attempt=1,
            mail=0,
            lane=parent.home,
            home=parent.home,
            parent=parent.run_id,
            awaited=start.awaited,
            depth=parent.depth + 1,
            ancestor_locks=start.ancestor_locks,
            cause=chain_of((*parent.cause, parent.workflow)),
            trace=parent.trace,
        )
        if self._policy.rules(parent.workspace, start.workflow).slow:
            transitions.ENQUEUE.apply(child, due=start.at, lane=ROUTER, reason=SLOW)
        else:
            transitions.ENQUEUE.apply(child, due=start.at, lane=parent.home)
        return child

    async def _flush_children(self, births: list[tuple[Head, bool]]) -> dict[str, Failure]:
        """Store children, each given with whether it may be born owned."""
        children = [child for child, _ in births]
        stored = await self._local.insert_children(children, {child.key for child, local in births if local})
        for child in stored.fresh:
            if child.owner is None or child.key in stored.repeated:
                self._resumes.nudge(child.lane, child.workspace, child.created)
        fresh = {child.order for child in stored.fresh}
        return {
            child.order: failure(Code.STORE_REFUSED, stored.refused[child.key])
            if child.key in stored.refused
            else failure(Code.ALREADY_EXECUTING, f"A run with the id {child.run_id} exists already")
            for child in children
            if child.order not in fresh
        }

    async def _retry_child(self, parent: Head, retry: RetryChild) -> list[Delivery]:
        key = scoped(parent.workspace, retry.run_id)
        while True:
            await self._store.heads.reopen([key], retry.retries)
            child = await self._store.heads.get(key)
            if child is None or child.expiring:
                why = failure(Code.RUN_NOT_FOUND, f"The child {retry.run_id} has passed its retention")
                return [Delivery(parent.key, Letter("child", retry.call, retry.run_id, failure=why))]
            if child.retries > retry.retries:
                self._resumes.nudge(child.lane, child.workspace)
                return []
            # The child tells its parent of a failure before it is unclaimed, so its head may not say FAILED yet.
            await asyncio.sleep(0.2)

    async def _flush_settled(self, effects: list[tuple[str, Consume | Answer]]) -> None:
        await self._store.inbox.settle(
            [mail_id(key, each.dedupe_id) for key, each in effects if isinstance(each, Consume)],
            [(mail_id(key, each.dedupe_id), each.reply) for key, each in effects if isinstance(each, Answer)],
        )
