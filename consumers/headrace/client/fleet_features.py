"""Whether every live worker understands a stored form that a client is about to write."""

import asyncio

from headrace.model.errors import ConfigError, Refused, Unavailable
from headrace.model.features import Feature
from headrace.store.database import Document
from headrace.store.store import Store
from headrace.store.workers import shared_features

_KEEP_SECONDS = 5.0
_PATIENCE_SECONDS = 1.0
# Only a worker deletes a late heartbeat, so one may outlive its fleet. After an outage, live workers' are late too.
_GONE_AFTER_MS = 60_000


class FleetFeatures:
    """Reads the heartbeats every few seconds while it is asked. In an outage, the last answer stands."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lacking: dict[Feature, list[str]] | None = None
        self._fresh_until = float("-inf")
        self._looking: asyncio.Task[Exception | None] | None = None

    async def require(self, feature: Feature) -> None:
        if asyncio.get_running_loop().time() >= self._fresh_until:
            if self._looking is None or self._looking.done():
                self._looking = asyncio.create_task(self._look())
            if (error := await asyncio.shield(self._looking)) and self._lacking is None:
                kind = Unavailable if isinstance(error, Unavailable) else ConfigError
                raise kind(f"Cannot tell whether every worker understands `{feature}`, so nothing was done: {error}")
        if older := (self._lacking or {}).get(feature):
            who = older[0] + (f" and {len(older) - 1} more" if len(older) > 1 else "")
            if feature is Feature.FLOWS:
                raise Refused(
                    f"A worker that cannot run flows is alive ({who}), and would drop their triggers. Nothing was "
                    "done: upgrade it, with the extra `headrace[flows]`, and try again"
                )
            raise Refused(
                f"A worker of an earlier release is alive ({who}), and does not understand `{feature}`. "
                "Nothing was done: finish the upgrade, and try again"
            )

    async def close(self) -> None:
        if self._looking is not None:
            self._looking.cancel()
            await asyncio.wait([self._looking])

    async def _look(self) -> Exception | None:
        try:
            async with asyncio.timeout(None if self._lacking is None else _PATIENCE_SECONDS):
                await self._store.database.sync_clock()
                self._lacking = _lacking(await self._store.workers.all(), self._store.now())
        except (Unavailable, ConfigError, TimeoutError) as error:
            if self._lacking is None:
                return error
        self._fresh_until = asyncio.get_running_loop().time() + _KEEP_SECONDS
        return None


def _lacking(workers: list[Document], now: int) -> dict[Feature, list[str]]:
    live = {str(each["_id"]): shared_features([each]) for each in workers if each["expires"] > now - _GONE_AFTER_MS}
    return {feature: sorted(name for name, has in live.items() if feature not in has) for feature in Feature}
