"""The action `http`. It imports httpx when a flow first needs it."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from headrace.fleet.flows.http.errors import HttpError
from headrace.model.errors import HeadraceError
from headrace.model.settings import Settings
from headrace.sdk.steps import current_step
from headrace.store.secrets import Secrets
from headrace.store.store import Store

if TYPE_CHECKING:
    from headrace.fleet.flows.http.exchange import Network

# The deadline of a step with no `timeout`, and the longest of one that has one.
USUAL_SECONDS = 30
LONGEST_SECONDS = 300


class HttpStep:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._secrets = Secrets(store.database)
        self._now = store.now
        self._scrubbing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # The kit puts its stand-in here.
        self.network: Network | None = None

    async def __call__(self, options: Mapping[str, Any]) -> dict[str, Any]:
        outcome = await self._attempt(options)
        # Raised here, since tools such as Sentry record the variables of every frame that an error has passed.
        if isinstance(outcome, HttpError):
            raise outcome
        return outcome

    async def close(self) -> None:
        if self.network is not None:
            await self.network.close()

    async def _attempt(self, options: Mapping[str, Any]) -> dict[str, Any] | HttpError:
        from headrace.fleet.flows.http.exchange import Exchange
        from headrace.fleet.flows.http.pools import Pools

        step = current_step()
        network = self.network = self.network or Pools(self._settings.flows.allow_networks)
        scrubbing = self._scrubbing.setdefault(step.workspace, asyncio.Lock())
        exchange = Exchange(options, step.workspace, step.idempotency_key, scrubbing)
        # The engine itself ends a step at its `timeout`.
        seconds = LONGEST_SECONDS if cast(Any, step).call.step.has_timer else USUAL_SECONDS
        try:
            await exchange.load_secrets(self._secrets, has_keys=bool(self._settings.encryption.keys))
            answer, value = await exchange.perform(network, seconds)
            exchange.judge(answer, value["text"], self._now())
        except HttpError as error:
            return exchange.report(error)
        except Exception as error:
            why = str(error) if isinstance(error, HeadraceError) else f"the request failed with {type(error).__name__}"
            return exchange.report(HttpError(why))
        return value
