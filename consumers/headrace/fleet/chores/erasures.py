"""Finishing erasures that nobody is working on, and removing what stale workers have stored since."""

from collections.abc import Awaitable, Callable

from headrace.fleet.runtime.chore_share import ChoreShare
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.logs import log
from headrace.store.store import Store

# An erased workspace is swept again after this share of the time since, so an old one costs next to nothing.
_SWEEP_AFTER = 0.5


class ErasureFinisher:
    def __init__(
        self, store: Store, policy: PolicyCache, share: ChoreShare, sweep_source: Callable[[str], Awaitable[None]]
    ) -> None:
        self._sweep_source = sweep_source
        self._store = store
        self._policy = policy
        self._share = share
        self._sweep_at: dict[str, float] = {}

    async def look(self) -> None:
        erasures = self._store.erasures
        await self._policy.refresh(1000)
        for workspace, known in list(self._policy.erasures.items()):
            now = self._store.now()
            if not known.is_closed or not self._share.includes(f"erasure/{workspace}"):
                continue
            if not known.erased_at:
                erasure = await erasures.get(workspace)
                if erasure and erasure.is_closed and not erasure.erased_at and erasure.erasing_until < now:
                    await erasures.erase(erasure)
                    log.info("workspace.erased", workspace=workspace)
            elif now >= self._sweep_at.get(workspace, 0):
                await erasures.sweep(known)
                await self._sweep_source(workspace)
                self._sweep_at[workspace] = now + (now - known.erased_at) * _SWEEP_AFTER
