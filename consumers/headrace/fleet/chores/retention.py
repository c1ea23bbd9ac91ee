"""Removing what has outlived its retention."""

from collections.abc import Sequence
from contextlib import suppress

from headrace.broker.ports import Broker
from headrace.engine.rules.retention import ANY, RetentionRules
from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.controls import FOREVER
from headrace.model.durations import DAY_MS
from headrace.model.errors import ConfigError, Unavailable
from headrace.model.topics import RETENTION_DAYS
from headrace.store.expiry import TOMBSTONES, Expired
from headrace.store.listing import Listing
from headrace.store.schema import grouped
from headrace.store.store import Store

# Each workspace that has a rule costs queries of its own.
_WORKSPACES_MS = 30_000
_FROM_THE_START_MS = 3_600_000
# A tombstone lasts this long even if the topics keep less, since a producer may send a start again.
_SHORTEST_TOMBSTONE_MS = (RETENTION_DAYS + 1) * DAY_MS


class _RulesChangedError(Exception):
    pass


class Retention:
    def __init__(
        self, store: Store, broker: Broker, policy: PolicyCache, share: ChoreShare, days: float, lanes: Sequence[str]
    ) -> None:
        self._store = store
        self._broker = broker
        self._policy = policy
        self._share = share
        self._lanes = lanes
        self._rules = RetentionRules(round(days * DAY_MS), {})
        self._policy_changes = 0
        # When the last whole round began, and the last that also passed over all the runs which are spared.
        self._round_at = self._full_round_at = self._workspaces_at = 0

    async def expire(self) -> None:
        """Remove this worker's share of what has expired.

        The time is fixed for the round, so a workflow whose runs keep ending cannot keep the round from ending.
        """
        await self._read_rules()
        now = self._store.now()
        if now - self._full_round_at > _FROM_THE_START_MS:
            self._round_at, self._full_round_at = 0, now
        with suppress(_RulesChangedError):
            await self._expire_everywhere(now)
            self._round_at = now
            if now - self._workspaces_at >= _WORKSPACES_MS:
                await self._expire_in_workspaces(now)
                await self._expire_tombstones(now)
                self._workspaces_at = now
        while self._share.includes("expiry") and await self._store.expiry.remove_lapsed():
            pass
        while self._share.includes("expiry") and await self._store.values.remove_unused():
            pass

    async def _expire_everywhere(self, now: int) -> None:
        rules, named = self._rules, self._rules.workflows()
        async for workflows in self._store.expiry.workflows(now - rules.shortest_ms()).pages():
            for like, alike in grouped((each if each in named else ANY, each) for each in workflows).items():
                own_ms = rules.own_ms(ANY, like)
                keep_ms = own_ms or rules.default_ms
                mine = [workflow for workflow in alike if self._share.includes(f"expiry/{workflow}")]
                expired = Expired(mine, now - keep_ms, None, rules.keeping_longer(like), self._round_at - keep_ms)
                await self._remove(expired, own_ms)

    async def _expire_in_workspaces(self, now: int) -> None:
        rules, listing = self._rules, Listing(self._store.database)
        for workspace in rules.workspaces():
            if self._share.includes(f"expiry in/{workspace}"):
                async for workflows in listing.workflows(workspace).pages():
                    for own_ms, alike in grouped((rules.own_ms(workspace, each), each) for each in workflows).items():
                        if own_ms is not None:
                            await self._remove(Expired(alike, now - own_ms, workspace), own_ms)

    async def _expire_tombstones(self, now: int) -> None:
        if self._share.includes("expiry") and await self._store.expiry.has_tombstones(now - _SHORTEST_TOMBSTONE_MS):
            with suppress(Unavailable, ConfigError):
                if (kept_ms := await self._broker.longest_retention_ms(self._lanes)) < FOREVER:
                    await self._remove(Expired(TOMBSTONES, now - max(kept_ms + DAY_MS, _SHORTEST_TOMBSTONE_MS)), None)

    async def _remove(self, runs: Expired, own_ms: int | None) -> None:
        """Only `retention_days` is sure to outlast the topics, so a run that goes by a rule leaves a tombstone."""
        while runs.workflows and await self._store.expiry.remove_runs(runs, tombstones=own_ms is not None):
            # An operator who has set too short a time can still save the rest.
            if await self._read_rules():
                raise _RulesChangedError

    async def _read_rules(self) -> bool:
        """Say whether they have changed."""
        await self._policy.refresh(1000)
        if self._policy.changes == self._policy_changes:
            return False
        self._policy_changes, old = self._policy.changes, self._rules
        self._rules = RetentionRules.of(old.default_ms, self._policy.controls.values())
        if self._rules != old:
            self._round_at = self._workspaces_at = 0
        return self._rules != old
