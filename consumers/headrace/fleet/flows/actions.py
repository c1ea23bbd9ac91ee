"""The table of flows' built-in steps; see `engine/replay/flow_actions.py`."""

from collections.abc import Awaitable, Callable
from typing import Any

from headrace.fleet.flows.expressions import Evaluator
from headrace.fleet.flows.http.step import HttpStep
from headrace.fleet.flows.rows import RowSteps
from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.model.settings import Settings
from headrace.sdk.catalog import Catalog
from headrace.store.forms import Forms
from headrace.store.store import Store


class FlowActions(dict[str, Callable[..., Awaitable[Any]]]):
    """Expressions are evaluated in this process, which is right for quarantine, until a worker gives its sandbox."""

    def __init__(self, settings: Settings, catalog: Catalog, store: Store) -> None:
        self.evaluator = Evaluator(LocalSandbox(catalog))
        super().__init__(evaluate=self.evaluator, count_steps=store.flows.count_steps)
        self["http"] = self.http = HttpStep(settings, store)
        self.rows = RowSteps(settings, store.database)
        self.update(self.rows.actions())
        self["expire_form"] = Forms(store.database).expire

    async def close(self) -> None:
        """Close the connections that the steps have opened."""
        await self.http.close()
        await self.rows.close()
