"""Deciding when groups of starts close: when they are quiet, full or old, or their workspace has too many waiting."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from headrace.engine.rules import groups
from headrace.fleet.effects.merges import Merger
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.supervision import Supervision
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.groups import BATCH, DEBOUNCE, Closing, Group, Member, Merge
from headrace.model.logs import log
from headrace.model.runs import Head, scoped
from headrace.plumbing.log_limiter import LogLimiter
from headrace.store import transitions
from headrace.store.counts import RunCounts
from headrace.store.groups import merged_error
from headrace.store.schema import RUNS
from headrace.store.store import Store
from headrace.store.unreadable import report_unreadable

_MEMBERS_AT_ONCE = 5000
_GROUPS_AT_ONCE = 50
_STARTS_A_TURN = 500
# Groups that another worker is closing are passed over until the next poll.
_MOST_STUCK = 1000
# A closing holds the heads that it has yet to store.
_FILL_BYTES = 4_000_000
_COUNT_EVERY_MS = 1000
_LOG_AGAIN_SECONDS = 30


class GroupCloser:
    def __init__(
        self, store: Store, tasks: Tasks, supervision: Supervision, share: ChoreShare, merger: Merger, max_waiting: int
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._supervision = supervision
        self._share = share
        self._merger = merger
        self._max_waiting = max_waiting
        # By workspace, the batches that starts have joined since they were last looked at.
        self._grown: dict[str, dict[str, None]] = {}
        # By workspace, when its waiting starts were counted, and how many there were with those that have come since.
        self._counted: dict[str, tuple[int, int]] = {}
        self._full: set[str] = set()
        self._checking: asyncio.Task[None] | None = None
        self._log_limiter = LogLimiter(_LOG_AGAIN_SECONDS)

    def is_full(self, workspace: str) -> bool:
        """Whether it is at its cap with starts that have no group, and so cannot be sent on early."""
        return workspace in self._full

    def stop(self) -> None:
        if self._checking is not None:
            self._checking.cancel()

    async def poll(self) -> None:
        """Close the groups whose time has come. Workspaces take turns."""
        store, stuck, more = self._store.groups, set[str](), True
        while more:
            more = False
            for reason in (DEBOUNCE, BATCH):
                async for page in store.workspaces(reason).pages():
                    names: list[str] = []
                    for workspace in (each for each in page if self._share.includes(f"groups/{each}")):
                        due = await store.next_to_close(workspace, _STARTS_A_TURN, but=stuck, due=True)
                        names += due[:_GROUPS_AT_ONCE]
                    stuck.update(await self._close(names))
                    more |= bool(names) and len(stuck) < _MOST_STUCK

    async def fill(self, joining: Mapping[Group, Sequence[Head]]) -> Collection[str]:
        """Close the batches that these new starts fill. They are stored as merged, which saves each a write.

        Returns their keys. The rest are the caller's to store, duplicates and those that MongoDB refused included.
        """
        many = {g: heads for g, heads in joining.items() if g.control == BATCH and 2 * len(heads) >= g.max_size}
        planned = await asyncio.gather(*(self._fill(group, heads) for group, heads in many.items()))
        plans = {closing.token: (closing, heads) for closing, heads in filter(None, planned)}
        won = await self._store.groups.begin([closing for closing, _ in plans.values()]) if plans else []
        return await self._merger.carry_out(won, [head for each in won for head in plans[each.token][1]])

    def note_joined(self, heads: Iterable[Head]) -> None:
        """These starts are stored. Their batches may be full, and so may their workspaces."""
        for head in heads:
            if (grown := self._grown.get(workspace := head.workspace)) is None:
                grown = self._grown[workspace] = {}
            if head.reason == BATCH and head.group:
                grown[head.group] = None
            at, count = self._counted.get(workspace, (0, 0))
            self._counted[workspace] = at, count + 1
        if self._grown and (self._checking is None or self._checking.done()):
            self._checking = self._tasks.spawn(self._check())

    async def _check(self) -> None:
        while self._grown:
            await self._supervision.attempt("chore", "grown-groups", self._check_some)
        now = self._store.now()
        self._counted = {name: each for name, each in self._counted.items() if now - each[0] < _COUNT_EVERY_MS}

    async def _check_some(self) -> None:
        names: list[str] = []
        while self._grown and len(names) < _GROUPS_AT_ONCE:
            workspace = next(iter(self._grown))
            grown = list(self._grown.pop(workspace))
            names += grown[:_GROUPS_AT_ONCE]
            if rest := grown[_GROUPS_AT_ONCE:]:
                self._grown[workspace] = dict.fromkeys(rest)
            await self._keep_to_cap(workspace)
        await self._close(names)

    async def _keep_to_cap(self, workspace: str) -> None:
        """Close a workspace's groups early while too many of its starts wait."""
        store, (at, count) = self._store, self._counted.get(workspace, (0, 0))
        if count <= self._max_waiting and store.now() - at < _COUNT_EVERY_MS:
            return
        while True:
            count = sum((await RunCounts(store.database).waiting_starts(workspace)).values())
            self._counted[workspace] = store.now(), count
            if count <= self._max_waiting:
                return self._full.discard(workspace)
            if self._log_limiter.allows(workspace, store.now() / 1000):
                log.warning("groups.over_cap", workspace=workspace, waiting=count, outcome="its groups close early")
            over = min(count - self._max_waiting, _STARTS_A_TURN)
            if not (names := await store.groups.next_to_close(workspace, over, due=False)):
                return self._full.add(workspace)
            if await self._close(names, early=True):
                return

    async def _close(self, names: Sequence[str], *, early: bool = False) -> list[str]:
        """Close those of these groups that may be. Returns those that it could do nothing about."""
        store, stuck = self._store, []
        for first in range(0, len(names), _GROUPS_AT_ONCE):
            some, waits = names[first : first + _GROUPS_AT_ONCE], _Waits(store)
            plans = await asyncio.gather(*(self._plan(name, early, waits) for name in some))
            closings = [self._merger.closing(name, merges) for name, merges in zip(some, plans, strict=True) if merges]
            won = await store.groups.begin(closings) if closings else []
            await waits.store()
            await self._merger.carry_out(won)
            done = {*waits.groups, *(each.group for each in won)}
            stuck += [name for name in some if name not in done]
        return stuck

    async def _plan(self, name: str, early: bool, waits: "_Waits") -> list[Merge]:
        try:
            group = Group.named(name)
        except ValueError:
            report_unreadable(RUNS, f"group={name}")
            return []
        if group.control == DEBOUNCE:
            return await self._plan_burst(group, early, waits)
        members = await self._store.groups.members(name, _MEMBERS_AT_ONCE)
        batches, rest = groups.full_batches(members, group.max_size)
        if len(members) == _MEMBERS_AT_ONCE:
            self._grown.setdefault(group.workspace, {})[name] = None
        elif rest and ((early and not batches) or rest[0].arrived + group.max_wait_ms <= self._store.now()):
            batches.append(rest)
        return list(map(self._merger.merge_of, batches))

    async def _plan_burst(self, group: Group, early: bool, waits: "_Waits") -> list[Merge]:
        store, name, now = self._store, group.name, self._store.now()
        if not (latest := await store.groups.members(name, 2, latest=True)):
            return []
        quiet = early or latest[0].arrived + group.period_ms <= now
        # A start whose key is not known yet may be of this burst.
        doubt = quiet and not early and await waits.has_ungrouped(group)
        members = await store.groups.members(name, _MEMBERS_AT_ONCE if quiet and not doubt else 1)
        if members and (not quiet or doubt):
            if (at := groups.closes_at(group, members[0].arrived, now if doubt else latest[0].arrived)) > now:
                waits.put_off(group, latest, at, members[0].arrived + group.max_wait_ms)
                return []
            members = await store.groups.members(name, _MEMBERS_AT_ONCE)
        if len(members) < _MEMBERS_AT_ONCE:
            return [self._merger.merge_of(members)] if members else []
        # Too many for one closing. Most of these go into the latest among them, which goes on waiting.
        last = max(members, key=groups.place_of)
        kept = {each.run_id for each in (members[0], last, *groups.cause_bearers(members))}
        return [Merge(last.run_id, [each.run_id for each in members if each.run_id not in kept], is_partial=True)]

    async def _fill(self, group: Group, heads: Sequence[Head]) -> tuple[Closing, list[Head]] | None:
        """A closing, with merged copies of the new heads that it takes. Starts that wait already go first."""
        name, now = group.name, self._store.now()
        waiting, repeats = await asyncio.gather(
            self._store.groups.members(name, _MEMBERS_AT_ONCE), self._store.heads.peek([e.key for e in heads], ())
        )
        known, new, size_bytes = {each.run_id for each in waiting}, {}, 0
        for head in sorted(heads, key=lambda each: each.order) if len(waiting) < _MEMBERS_AT_ONCE else ():
            is_new = head.key not in repeats and head.run_id not in known
            if is_new and (size_bytes := size_bytes + len(head.input) + 500) < _FILL_BYTES:
                member = Member(head.run_id, head.order, head.created, now, groups.batch_share(head), None, head.cause)
                new[head.run_id] = head
                waiting.append(member)
        merges = list(map(self._merger.merge_of, groups.full_batches(waiting, group.max_size)[0]))
        copies = []
        for merge in merges:
            error = merged_error(merge.into)
            for head in filter(None, map(new.get, merge.members)):
                copies.append(copy := msgspec.structs.replace(head))
                transitions.MERGE_AT_ONCE.apply(copy, merged_into=merge.into, error=error, ended=now)
        return (self._merger.closing(name, merges, copies), copies) if merges else None


class _Waits:
    """The bursts that a round has found to be going on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.groups: dict[str, tuple[str, int, int]] = {}
        self._starts: list[tuple[list[str], int]] = []
        self._ungrouped: dict[tuple[str, str], asyncio.Future[list[str]]] = {}

    async def has_ungrouped(self, group: Group) -> bool:
        if (scope := (group.workspace, group.workflow)) not in self._ungrouped:
            self._ungrouped[scope] = asyncio.ensure_future(self._store.groups.ungrouped(scope[0], 1, scope[1]))
        return bool(await self._ungrouped[scope])

    def put_off(self, group: Group, latest: Sequence[Member], at: int, at_the_latest: int) -> None:
        """Only the latest two starts bring the next look, so that the others are written once. One may be cancelled."""
        self.groups[group.name] = (group.name, latest[0].arrived, at_the_latest)
        self._starts.append(([scoped(group.workspace, each.run_id) for each in latest], at))

    async def store(self) -> None:
        if self.groups:
            await self._store.groups.look_later(self._starts, self.groups.values())
