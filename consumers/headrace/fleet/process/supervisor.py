"""`headrace worker --processes N`: workers in child processes, behind one metrics port."""

import asyncio
import signal
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

from prometheus_client import CollectorRegistry, Counter, Metric, disable_created_metrics, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from headrace.fleet.runtime.pipes import Child
from headrace.model.errors import ConfigError
from headrace.model.logs import log
from headrace.model.settings import Settings
from headrace.plumbing.probes import serve_probes

_LOOK_SECONDS = 0.1
_RESTART_SECONDS = (0.5, 1, 2, 5, 10)
_STEADY_SECONDS = 60
_PROBE_SECONDS = 5
# Longer than a worker gives itself to exit.
_EXIT_MARGIN_SECONDS = 15


class _Slot:
    """One of the N, across restarts of its process."""

    def __init__(self, number: int, request: tuple[str, str, str]) -> None:
        self.number = number
        self.child = Child("headrace.fleet.process.supervised")
        self._request = request
        self._port: int | None = None

    async def start(self) -> None:
        """Raises ConfigError if the process ends before its app is up."""
        self._port, self.child = None, Child("headrace.fleet.process.supervised")
        try:
            answer = await self.child.ask(self._request)
        except EOFError:
            answer = f"worker process {self.number} exited with {await self.child.close(5)} as it started"
        if isinstance(answer, str):
            raise ConfigError(answer)
        self._port = answer

    def get(self, path: str) -> bytes | None:
        """Called on the probe server's threads."""
        status, body = self._ask(path)
        return body if status == 200 else None

    def why_failing(self, path: str) -> str | None:
        status, body = self._ask(path)
        why = body.decode(errors="replace").removeprefix("failing: ").strip() or "it does not answer"
        return None if status == 200 else f"process {self.number}: {why}"

    def _ask(self, path: str) -> tuple[int, bytes]:
        if (port := self._port) is None:
            return 0, b""
        connection = HTTPConnection("127.0.0.1", port, timeout=_PROBE_SECONDS)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, HTTPException):
            return 0, b""
        finally:
            connection.close()

    async def ended(self) -> int:
        while (status := self.child.status) is None:
            await asyncio.sleep(_LOOK_SECONDS)
        self._port = None
        return status


class Supervisor:
    def __init__(self, app_spec: str, settings: Settings, role: str, processes: int) -> None:
        self._settings = settings
        self._role = role
        request = (app_spec, settings.model_dump_json(exclude_unset=True), role)
        self._slots = [_Slot(number, request) for number in range(1, processes + 1)]
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._restarts = Counter("headrace_process_restarts", "Worker processes started again", registry=None)

    def _check(self, path: str) -> bool | str:
        return next(filter(None, (slot.why_failing(path) for slot in self._slots)), True)

    async def run(self) -> int:
        """The exit status, after SIGTERM or SIGINT has drained every process."""
        registry = CollectorRegistry()
        registry.register(self)
        probes = serve_probes(
            self._settings.metrics_host,
            self._settings.metrics_port,
            lambda: generate_latest(registry),
            lambda: self._check("/healthz"),
            lambda: self._check("/readyz"),
        )
        keeping = asyncio.ensure_future(self._keep_all(probes.port))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, keeping.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await keeping
        finally:
            living = [slot.child for slot in self._slots if slot.child.status is None]
            for child in living:
                child.terminate()
            seconds = self._settings.drain_seconds + _EXIT_MARGIN_SECONDS
            statuses = await asyncio.gather(*(child.close(seconds) for child in living))
        # One that was still importing had no handler for the signal, and nothing to drain.
        return int(any(status not in (None, 0, -signal.SIGTERM, -signal.SIGINT) for status in statuses))

    def collect(self) -> list[Metric]:
        """Samples are labelled by process and not added up, so that one restart is no reset of the others' counts."""
        families: dict[str, Metric] = {}
        for slot in self._slots:
            for family in text_string_to_metric_families((slot.get("/metrics") or b"").decode()):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [s._replace(labels={**s.labels, "process": str(slot.number)}) for s in family.samples]
        return [*self._restarts.collect(), *families.values()]

    async def _keep_all(self, port: int) -> None:
        await asyncio.gather(*(slot.start() for slot in self._slots))
        log.info("worker.started", role=self._role, metrics_port=port, processes=len(self._slots))
        await asyncio.gather(*map(self._keep, self._slots))

    async def _keep(self, slot: _Slot) -> None:
        clock, failures = asyncio.get_running_loop().time, 0
        while True:
            started = clock()
            status = await slot.ended()
            await slot.child.close()
            failures = 0 if clock() - started > _STEADY_SECONDS else min(failures + 1, len(_RESTART_SECONDS) - 1)
            log.error("worker.process_died", process=slot.number, status=status, outcome="it is started again")
            await asyncio.sleep(_RESTART_SECONDS[failures])
            self._restarts.inc()
            try:
                await slot.start()
            except ConfigError as error:
                log.error("worker.process_not_started", process=slot.number, cause=str(error))
