"""Telling the fleet what this worker's code and settings declare: each workflow's `rate` and `slow`, and the limits.

In a rollout, workers disagree. Code carries no date, so declarations are ranked by when the fleet first saw them.
A later one replaces an earlier one at once. An earlier one comes back only when no worker is left that has the
one in force, which tells a rollback from an old pod that has restarted.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.policy import PolicyCache
from headrace.model.controls import DEFAULTS, Control, Declaration, workflow_id
from headrace.model.runs import Stamps
from headrace.sdk.catalog import Catalog
from headrace.store.store import Store

LOOK_SECONDS = 5
_REMEMBERED = 16
# Replicas that start together race to write. Whatever is left after this many tries waits for the next look.
_TRIES = 10


class Declarations:
    def __init__(self, store: Store, catalog: Catalog, policy: PolicyCache, lease: Lease, stamps: Stamps) -> None:
        self._store = store
        self._policy = policy
        self._lease = lease
        self._stamps = stamps
        self._mine = {
            workflow_id(name): Declaration(
                version=each.version, rate=each.rate, declared_slow=each.slow, merges=name in catalog.grouped
            )
            for name, each in catalog.newest.items()
        } | {DEFAULTS: policy.defaults.declaration}

    async def publish(self) -> None:
        # The heartbeat comes first: without one, other workers would take this declaration for a dead worker's.
        await self._lease.renewed()
        await self._settle(self._mine, starting=True)

    async def look(self) -> None:
        await self._policy.refresh()
        controls = self._policy.controls
        if disputed := {
            key: mine
            for key, mine in self._mine.items()
            if key not in controls or controls[key].declared != mine or self._lease.identity not in controls[key].by
        }:
            await self._settle(disputed, starting=False)

    async def _settle(self, mine: Mapping[str, Declaration], *, starting: bool) -> None:
        store = self._store
        for _ in range(_TRIES):
            stored = {control.id: control for control in await store.controls.get(mine)}
            # Workers are read after the controls, so that every worker that a control names has registered by then.
            living = {str(worker["_id"]).rpartition(".")[0] for worker in await store.workers.all()}
            decided = (
                decide(stored.get(key) or Control(key), declaration, self._lease.identity, living, starting=starting)
                for key, declaration in mine.items()
            )
            changes = [control for control in decided if control is not None]
            if not changes or await store.controls.declare(changes, self._stamps.next(self._store.now())):
                return


def decide(control: Control, mine: Declaration, me: str, living: Collection[str], *, starting: bool) -> Control | None:
    """What the control should become, if it should change."""
    current, by = control.declaration, tuple(worker for worker in control.by if worker in living)
    if control.declared == mine:
        return None if me in control.by else replace(control, by=(*by, me))
    ranked = control.history or (current,)
    if starting and mine not in ranked:
        ranked = (*ranked, mine)[-_REMEMBERED:]
    if by and (mine not in ranked or current in ranked[ranked.index(mine) :]):
        return None
    return replace(control.under(mine), history=ranked, by=(me,))
