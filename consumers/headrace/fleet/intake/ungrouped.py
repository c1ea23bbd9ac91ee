"""Giving groups to the starts that were stored with none: delayed ones, large ones, and those with a slow key."""

import asyncio
from collections.abc import Sequence
from functools import partial

from headrace.engine.rules import groups
from headrace.fleet.chores.groups import GroupCloser
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.intake.group_keys import Question, find_groups
from headrace.fleet.isolation.sandbox import Sandbox
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.supervision import Supervision
from headrace.fleet.runtime.tasks import Tasks
from headrace.flows.definition import Outline
from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.groups import UNGROUPED
from headrace.model.large_values import full_size, reference_of, restored
from headrace.model.runs import Failure, Head, Status
from headrace.store.store import Store

_WORKSPACES_AT_ONCE = 16
_STARTS_AT_ONCE = 500
_BYTES_AT_ONCE = 1_000_000
# The sandbox answers every call within its deadline, unless it cannot start.
_PATIENCE_SECONDS = 60
_AGAIN_MS = 10_000


class GroupFinder:
    def __init__(
        self,
        store: Store,
        flows: FlowDirectory,
        tasks: Tasks,
        supervision: Supervision,
        metrics: Metrics,
        share: ChoreShare,
        sandbox: Sandbox,
        closer: GroupCloser,
        unattended: UnattendedMail,
    ) -> None:
        self._store = store
        self._flows = flows
        self._tasks = tasks
        self._supervision = supervision
        self._metrics = metrics
        self._share = share
        self._sandbox = sandbox
        self._closer = closer
        self._unattended = unattended
        self._turns: dict[str, asyncio.Task[None]] = {}
        self._room = asyncio.Semaphore(_WORKSPACES_AT_ONCE)
        self._room_for_a_large_value = asyncio.Lock()

    async def poll(self) -> None:
        """Each workspace has a task of its own, so that one whose key function hangs holds up no other."""
        self._turns = {workspace: task for workspace, task in self._turns.items() if not task.done()}
        async for workspaces in self._store.groups.workspaces(UNGROUPED).pages():
            for workspace in workspaces:
                if workspace not in self._turns and self._share.includes(f"groups/{workspace}"):
                    self._turns[workspace] = self._tasks.spawn(self._serve(workspace))

    def stop(self) -> None:
        for task in self._turns.values():
            task.cancel()

    async def _serve(self, workspace: str) -> None:
        await self._supervision.attempt("chore", "group-keys", partial(self._group_all, workspace))

    async def _group_all(self, workspace: str) -> None:
        while self._share.includes(f"groups/{workspace}"):
            async with self._room:
                if not (keys := await self._store.groups.ungrouped(workspace, _STARTS_AT_ONCE)):
                    return
                found, _ = await self._store.heads.read(keys)
                heads = [found[key] for key in keys if key in found and self._flows.catalog.has_code_for(found[key])]
                await self._put_off(set(keys) - {head.key for head in heads})
                heads = _first_few(heads)
                await self._store.heads.fill_inputs(heads)
                for head in [head for head in heads if reference_of(head.types)]:
                    async with self._room_for_a_large_value:
                        await self._group([head])
                await self._group([head for head in heads if not reference_of(head.types)])

    async def _group(self, heads: Sequence[Head]) -> None:
        store, questions = self._store, list[Question]()
        await self._flows.load({head.workspace for head in heads})
        for head in heads:
            try:
                json, types = decrypted(head.input, "The input"), head.types
                if reference := reference_of(types):
                    loaded, types = restored(json, types, {reference: await store.values.get(head.key, reference)})
                    json = bytes(loaded)
                controls = self._flows.controls(head.workspace, head.workflow, head.flow is not None)
                questions.append((head, controls or groups.Controls(None, None, Outline()), json, types))
            except KeyMissing:
                await self._put_off({head.key})
        async for answers in find_groups(self._sandbox, questions, _PATIENCE_SECONDS):
            now, joined, failed = store.now(), [], {}
            for head, group in answers:
                if isinstance(group, Failure):
                    failed[head.key] = group
                    self._metrics.run_finished(self._flows.catalog.label_of(head), Status.FAILED.value).inc()
                else:
                    head.group, head.reason, head.arrived = group.name, group.control, now
                    head.look, head.size = now + group.period_ms, groups.batch_share(head)
                    joined.append(head)
            await store.groups.join(joined)
            await store.groups.refuse(failed.items())
            await self._unattended.attend(failed)
            self._closer.note_joined(joined)

    async def _put_off(self, keys: set[str]) -> None:
        """They wait for a worker that has their workflow and their encryption key."""
        if keys:
            await self._store.groups.look_later([(sorted(keys), self._store.now() + _AGAIN_MS)], [])


def _first_few(heads: Sequence[Head]) -> list[Head]:
    size_bytes = 0
    for count, head in enumerate(heads, 1):
        if (size_bytes := size_bytes + max(head.size, full_size(head.input, head.types))) >= _BYTES_AT_ONCE:
            return list(heads[:count])
    return list(heads)
