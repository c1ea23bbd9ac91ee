"""A worker inside another program."""

import asyncio
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self

from prometheus_client import generate_latest

from headrace.fleet.process.replica import Replica
from headrace.fleet.runtime.supervision import cause_of
from headrace.model.errors import ConfigError, HeadraceError
from headrace.model.logs import log
from headrace.model.settings import Settings, load_settings
from headrace.plumbing.probes import serve_probes
from headrace.sdk.app import App
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import FROM_LIFESPAN, imports_of, resources_of

_START_SECONDS = 15
_RESTART_SECONDS = 2


class Worker:
    """Runs an app on the caller's event loop, within `async with`, and drains it at the end.

    It takes settings as `AsyncClient` does. `resources` takes the place of the app's lifespan. The program's signal
    handlers and logging are left alone, and no port is opened unless `metrics_port` is set.
    """

    def __init__(
        self,
        app: App,
        settings: Settings | None = None,
        /,
        *,
        role: Literal["all", "consumer", "router"] = "all",
        resources: Any = FROM_LIFESPAN,
        config: str | Path | None = None,
        **overrides: Any,
    ) -> None:
        if not isinstance(app, App):
            raise TypeError(f"Worker takes a headrace.App, not a {type(app).__name__}")
        if role not in ("all", "consumer", "router"):
            raise ConfigError("role must be all, consumer or router")
        if settings is not None and (config or overrides):
            raise TypeError("give either a Settings object or keywords, not both")
        self._settings = settings or load_settings(Path(config) if config else None, **overrides)
        self._app = app
        self._role = role
        self._resources = resources
        self._replica: Replica | None = None
        self._stack: AsyncExitStack | None = None

    @property
    def ready(self) -> bool:
        """Whether it is reading its lanes, and both services answer: what `/readyz` would say."""
        return self._replica is not None and self._replica.why_not_ready() is None

    async def __aenter__(self) -> Self:
        """It returns when the worker is ready, or in an outage after 15 s. A wrong setting raises ConfigError."""
        if self._stack is not None:
            raise HeadraceError("this Worker is running already")
        catalog, resources = Catalog(self._app), self._resources
        async with AsyncExitStack() as stack:
            if resources is FROM_LIFESPAN:
                resources = await stack.enter_async_context(resources_of(catalog.lifespan))
            stack.push_async_callback(self._stop)
            failure = self._start(catalog, resources).executor.tasks.failure
            self._serve_probes(stack)
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_SECONDS):
                    while not (self.ready or failure.done()):
                        await asyncio.wait([failure], timeout=0.05)
            if failure.done():
                raise failure.result()
            stack.callback(asyncio.create_task(self._restart_after_failures(catalog, resources)).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            await stack.aclose()

    def _start(self, catalog: Catalog, resources: object) -> Replica:
        spec, given = imports_of(self._app), self._resources is not FROM_LIFESPAN
        replica = Replica(self._settings, catalog, spec, self._role, embedded=True, has_own_resources=given)
        self._replica, isolated = replica, spec is not None and not given
        identity, workflows = replica.executor.lease.identity, len(catalog.newest)
        log.info("worker.started", worker=identity, role=self._role, workflows=workflows, isolated=isolated)
        replica.start(resources)
        return replica

    def _serve_probes(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        if "metrics_port" in settings.model_fields_set:
            probes = serve_probes(
                settings.metrics_host,
                settings.metrics_port,
                lambda: generate_latest(self._replica.executor.metrics.registry) if self._replica else b"",
                lambda: (self._replica and self._replica.process.why_unhealthy()) or True,
                lambda: (self._replica.why_not_ready() or True) if self._replica else "it is restarting",
            )
            stack.callback(probes.close)

    async def _restart_after_failures(self, catalog: Catalog, resources: object) -> None:
        """Where a worker's own process would exit and be started again."""
        while self._replica is not None:
            error = await asyncio.shield(self._replica.executor.tasks.failure)
            cause = cause_of(error) if isinstance(error, Exception) else type(error).__name__
            log.error("worker.failed", cause=cause, outcome="it is started again, and its runs are recovered")
            await self._stop()
            await asyncio.sleep(_RESTART_SECONDS)
            self._start(catalog, resources)

    async def _stop(self) -> None:
        replica, self._replica = self._replica, None
        if replica is None:
            return
        try:
            if not replica.executor.tasks.failure.done():
                await replica.drain()
        finally:
            await replica.close()
        log.info("worker.stopped")
