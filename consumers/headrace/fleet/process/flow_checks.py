"""What a starting worker says to flows, and why it may not join a fleet that has them."""

from headrace.flows import no_app
from headrace.flows.expressions import can_evaluate
from headrace.model.controls import FLOWS
from headrace.model.errors import ConfigError
from headrace.model.flows import NEEDS_THE_EXTRA, Offers
from headrace.model.settings import Settings
from headrace.sdk.catalog import Catalog
from headrace.store.store import Store


def has_app(catalog: Catalog) -> bool:
    return bool(catalog.newest or catalog.offered_steps)


async def join_flows(store: Store, catalog: Catalog, settings: Settings) -> None:
    """Store what this worker offers to flows. Raises ConfigError if it would drop other workers' triggers."""
    is_flows_only = catalog.app is no_app.app
    if not can_evaluate():
        if is_flows_only or (await store.controls.get([FLOWS]) and await store.flows.any_in_force()):
            raise ConfigError(f"This worker would drop the triggers of the fleet's flows: {NEEDS_THE_EXTRA}")
        return
    if is_flows_only and await _fleet_has_an_app(store):
        raise ConfigError(
            "This fleet has a Python app, whose triggers and runs a worker with --flows-only would drop or park. Give "
            "this worker that app: it runs flows too. To retire the app, first deploy an empty headrace.App"
        )
    workflows = tuple(name for name, each in catalog.newest.items() if each.offered)
    worksheets = settings.flows.worksheets
    fields = tuple(each.workspace_field for each in worksheets.values())
    offers = Offers(tuple(catalog.offered_steps), workflows, tuple(worksheets), tuple(catalog.newest), fields)
    await store.flows.offer(offers)


async def _fleet_has_an_app(store: Store) -> bool:
    """Its workers may all be down just now. Those of the first release do not say, and always have one."""
    live = [each for each in await store.workers.all() if "role" in each and each["expires"] >= store.now()]
    if any(each.get("has_app", True) for each in live):
        return True
    if (offers := await store.flows.offers()) is not None:
        return bool(offers.taken or offers.steps)
    return any(control.version is not None for control in await store.controls.of_kind("workflow"))
