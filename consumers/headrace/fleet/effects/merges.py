"""Carrying out closings: starts are merged, and then the runs that take their place are admitted.

Every step may be done twice, and by two workers at once. Once the first step is over, each member is merged, cancelled
or another's for good, so all who read the members back make the same run.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from headrace.engine.rules import groups
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model import records, topics
from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.groups import BATCH, Closing, Control, Group, Member, Merge
from headrace.model.large_values import reference_of
from headrace.model.messages import Start
from headrace.model.records import Record
from headrace.model.runs import STORED_FORMAT, Head, Stamps, scoped
from headrace.model.tags import from_stored
from headrace.store.schema import CLOSINGS
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable
from headrace.store.workspace_data import delete_late_runs

_TAKEN_OVER_MS = 10_000
_BYTES_AT_ONCE = 4_000_000
_KEYS_AT_ONCE = 5000
_decode_heads = msgspec.json.Decoder(list[Head]).decode


class MergedStart(NamedTuple):
    """The start of a run that takes the place of `merged` others."""

    record: Record
    start: Start
    control: Control
    merged: int


class _Work(NamedTuple):
    closing: Closing
    group: Group
    merge: Merge
    keys: list[str]


class Merger:
    def __init__(
        self,
        store: Store,
        policy: PolicyCache,
        stamps: Stamps,
        metrics: Metrics,
        share: ChoreShare,
        unattended: UnattendedMail,
        known_name: Callable[[str], str],
        admit: Callable[[Sequence[MergedStart]], Awaitable[None]],
    ) -> None:
        self._store = store
        self._policy = policy
        self._stamps = stamps
        self._share = share
        self._unattended = unattended
        self._known_name = known_name
        self._admit = admit
        self._merged = metrics.counter("starts_merged", "Starts that a run took the place of", "workflow", "control")

    def merge_of(self, members: Sequence[Member]) -> Merge:
        into = hashlib.blake2b(self._stamps.next(self._store.now()).encode(), digest_size=12).hexdigest()
        ids = [each.run_id for each in sorted(members, key=groups.place_of)]
        size_bytes = min(sum(each.size for each in members), groups.BATCH_BYTES)
        return Merge(f"merged-{into}", ids, size_bytes, groups.joint_cause(members))

    def closing(self, group: str, merges: list[Merge], heads: Sequence[Head] = ()) -> Closing:
        now = self._store.now()
        token = self._stamps.next(now)
        return Closing(group, STORED_FORMAT, token, now, now + _TAKEN_OVER_MS, merges, msgspec.json.encode(heads))

    async def finish_abandoned(self) -> None:
        """Carry out the closings that are overdue, most likely because their workers have died."""
        after = ""
        while self._share.includes("closings"):
            closings, after = await self._store.groups.abandoned(after)
            for closing in closings:
                try:
                    Group.named(closing.group)
                    heads = _decode_heads(decrypted(closing.heads, "A closing"))
                except (ValueError, KeyMissing):
                    report_unreadable(CLOSINGS, closing.group)
                else:
                    await self.carry_out([closing], heads)
            if not after:
                return

    async def carry_out(self, closings: Sequence[Closing], new: Sequence[Head] = ()) -> Collection[str]:
        """Returns the keys of those `new` heads that are stored."""
        if not closings:
            return ()
        store, unfinished = self._store, set[str]()
        await self._policy.refresh()
        work = [
            _Work(closing, group, merge, [scoped(group.workspace, run_id) for run_id in merge.members])
            for closing, group in ((each, Group.named(each.group)) for each in closings)
            for merge in closing.merges
        ]
        if self._policy.erasures:
            work, new = await self._without_erased(work), [e for e in new if not self._is_erased(e)]
        work, fresh = await self._merge(work, new)
        for some in _in_parts(work):
            unfinished.update(await self._start_runs(some, fresh))
            await self._unattended.attend([key for each in some for key in each.keys])
        await store.groups.finish([each for each in closings if each.group not in unfinished])
        return fresh

    def _is_erased(self, head: Head) -> bool:
        return self._policy.is_erased(head.workspace, head.created)

    async def _without_erased(self, work: Sequence[_Work]) -> list[_Work]:
        """Delete the members that a stale worker stored after their workspace was erased."""
        for each in work:
            if each.group.workspace in self._policy.erasures:
                heads, _ = await self._store.heads.read(each.keys)
                if late := list(filter(self._is_erased, heads.values())):
                    await delete_late_runs(self._store.database, late)
        return [each for each in work if not self._policy.is_erased(each.group.workspace, each.closing.at)]

    async def _merge(self, work: Sequence[_Work], new: Sequence[Head]) -> tuple[list[_Work], dict[str, Head]]:
        """Returns the work with only the keys of the starts that it has got, and the new heads that were stored."""
        store, is_new = self._store, {head.key for head in new}
        waiting = [([key for key in e.keys if key not in is_new], e.closing.group, e.merge.into) for e in work]
        fresh, merged = await asyncio.gather(self._insert(new), store.groups.merge(waiting))
        if len(fresh) + merged == sum(len(each.keys) for each in work):
            return list(work), fresh
        taken = []
        for each in work:
            stored = await store.heads.peek(each.keys, ("merged_into",))
            keys = [key for key in each.keys if stored.get(key, {}).get("merged_into") == each.merge.into]
            taken += [each._replace(keys=keys)] if keys else []
        return taken, fresh

    async def _insert(self, heads: Sequence[Head]) -> dict[str, Head]:
        return {head.key: head for head in (await self._store.heads.insert(heads)).fresh} if heads else {}

    async def _start_runs(self, work: Sequence[_Work], known: dict[str, Head]) -> set[str]:
        """Admit the runs, and return the groups whose inputs this worker has no encryption key for."""
        store, unreadable, starts = self._store, set(), []
        given = [(e, e.keys if e.group.control == BATCH else e.keys[-1:]) for e in work if not e.merge.is_partial]
        if unknown := [key for _, keys in given for key in keys if key not in known]:
            read, _ = await store.heads.read(unknown)
            await store.heads.fill_inputs(list(read.values()))
            known = known | read
        for each, keys in given:
            # One that has been deleted since has no input.
            heads = [head for key in keys if (head := known.get(key)) and head.input and not head.deleted]
            try:
                for head in heads:
                    decrypted(head.input, "The input")
                    if head.types and (reference := reference_of(head.types)):
                        await store.values.copy(head.key, scoped(head.workspace, each.merge.into), [reference])
                starts += [_start_of(each, heads)] if heads else []
            except KeyMissing:
                unreadable.add(each.closing.group)
        if starts:
            await self._admit(starts)
        for each in work:
            self._merged.labels(self._known_name(each.group.workflow), each.group.control).inc(len(each.keys))
        return unreadable


def _in_parts(work: Sequence[_Work]) -> Iterator[list[_Work]]:
    part: list[_Work] = []
    size_bytes = count = 0
    for each in work:
        part.append(each)
        size_bytes, count = size_bytes + each.merge.size_bytes, count + len(each.keys)
        if size_bytes >= _BYTES_AT_ONCE or count >= _KEYS_AT_ONCE:
            yield part
            part, size_bytes, count = [], 0, 0
    if part:
        yield part


def _start_of(work: _Work, heads: Sequence[Head]) -> MergedStart:
    """The run has the tags that all these starts have, and a deadline if they all have one."""
    group, at, last = work.group, work.closing.at, heads[-1]
    json, types = groups.as_list(heads) if group.control == BATCH else (last.input, last.types)
    deadlines = [head.deadline for head in heads if head.deadline is not None]
    start = Start(
        workspace=group.workspace,
        workflow=group.workflow,
        run_id=work.merge.into,
        input=Raw(json),
        types=types,
        cause=work.merge.cause,
        only_python=last.flow is None,
        tags=from_stored(tuple(tag for tag in last.tags if all(tag in head.tags for head in heads))) or None,
        deadline=max(max(deadlines) - at, 1) / 1000 if len(deadlines) == len(heads) else None,
    )
    lane = topics.BATCH if all(head.home == topics.BATCH for head in heads) else topics.MAIN
    headers = {records.TRACEPARENT: last.trace.encode()} if last.trace else None
    return MergedStart(
        Record(lane, 0, 0, at, None, msgspec.json.encode(start), headers), start, group.control, len(work.keys)
    )
