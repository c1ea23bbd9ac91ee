"""`headrace dev`: the local stack, the console, and one worker, which is restarted when its code changes."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
import watchfiles

from headrace.cli import common
from headrace.cli.serve import DEFAULT_PORT
from headrace.flows import no_app
from headrace.flows.expressions import can_evaluate
from headrace.model.dev_server import announced, dev_url, make_dev_key
from headrace.model.errors import ConfigError
from headrace.model.local_stack import Addresses, read_addresses, stack_directory
from headrace.model.setting_sources import CONFIG_VARIABLE
from headrace.model.settings import Settings
from headrace.stack.native import LocalStack
from headrace.stack.server import is_free

app = typer.Typer()

_DEMO_APP = "headrace.stack.demo_app:app"
# An edit should not wait long for a slow step; what is unfinished is handed to the next worker.
_DRAIN_SECONDS = 3


@app.command()
def dev(
    target: Annotated[
        str | None, typer.Argument(metavar="[APP]", help="module:attribute or a file. The demo's app by default.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help=f"The console's. {DEFAULT_PORT} by default, or any if taken.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the console, when run from a terminal.")] = True,
    flows_only: Annotated[bool, typer.Option("--flows-only", help="Run tenants' flows, with no app.")] = False,
    config: common.ConfigOption = None,
) -> None:
    """Run a local Kafka, MongoDB, console and worker, reloading on edits. Ctrl-C stops what this started."""
    if flows_only and target:
        raise typer.BadParameter("give either APP or --flows-only")
    if config:
        os.environ[CONFIG_VARIABLE] = str(config)
    settings = common.settings()
    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    variables = _development_defaults(settings)
    with suppress(KeyboardInterrupt), ExitStack() as started:
        if local := _left_to_the_stack(settings):
            common.print_note("Starting Kafka and MongoDB")
            addresses = started.enter_context(LocalStack(stack_directory())).addresses
            variables |= {name: value for name, value in addresses.environment().items() if name in local}
            common.print_note(f"Kafka is at {addresses.bootstrap_servers} and MongoDB at {addresses.mongo_uri}")
        if "HEADRACE_MONGO__URI" in local and not settings.encryption.keys and can_evaluate():
            # Flows' secrets need one. Every process that uses this database finds it there.
            make_dev_key(settings.mongo.database)
        port = port or _console_port()
        variables |= started.enter_context(_public_url(port, settings, variables))
        started.enter_context(_console(port, variables, browser and sys.stderr.isatty()))
        spec = no_app.SPEC if flows_only else target or _DEMO_APP
        children = [_Child("worker", ["worker", spec], variables, settings.drain_seconds)]
        if settings.flows.worksheets:
            children.append(_Child("watcher", ["watch"], variables | {"HEADRACE_METRICS_PORT": "0"}, _DRAIN_SECONDS))
        for child in children:
            started.callback(child.stop)
        for edited in _edits(target):
            if edited:
                common.print_note(f"Reloading, because {os.path.relpath(edited)} changed")
            for child in children:
                if edited:
                    child.stop()
                child.keep_up()


def _console_port() -> int:
    with socket.create_server(("127.0.0.1", DEFAULT_PORT if is_free(DEFAULT_PORT) else 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _public_url(port: int, settings: Settings, variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Give the worker, and scripts that use the same database, the console's address unless the user named one."""
    if not is_free(port):
        raise ConfigError(f"Port {port} is taken: give the console another with --port")
    # One that was killed has left its address behind.
    named = settings.public_url != dev_url(settings.mongo.uri, settings.mongo.database) and settings.public_url
    url = named or f"http://127.0.0.1:{port}"
    with announced(url, variables.get("HEADRACE_MONGO__URI", settings.mongo.uri), settings.mongo.database):
        yield {"HEADRACE_PUBLIC_URL": url}


@contextmanager
def _console(port: int, variables: dict[str, str], browser: bool) -> Iterator[None]:
    command = [sys.executable, "-m", "headrace", "serve", "--port", str(port)]
    process = subprocess.Popen(command, env={**os.environ, **variables}, start_new_session=True)

    url = f"http://127.0.0.1:{port}/"

    def announce() -> None:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                common.print_note(f"The console is at {url}")
                # With no display, the only browsers are text ones, which would take over the terminal.
                if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & {*os.environ}):
                    webbrowser.open(url)
                return
            time.sleep(0.1)

    threading.Thread(target=announce, daemon=True).start()
    try:
        yield
    finally:
        _stop(process, _DRAIN_SECONDS)


def _stop(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    finally:  # Also on a second Ctrl-C.
        process.kill()
        process.wait()


class _Child:
    def __init__(self, name: str, arguments: list[str], variables: dict[str, str], drain_seconds: float) -> None:
        self._name = name
        self._command = [sys.executable, "-m", "headrace", *arguments]
        self._variables = {**os.environ, **variables}
        self._stop_seconds = float(variables.get("HEADRACE_DRAIN_SECONDS", drain_seconds)) + 10
        self._process: subprocess.Popen[bytes] | None = None

    def keep_up(self) -> None:
        """Start it, unless it has failed by itself: the same code would only fail again."""
        if self._process is None:
            # In its own session it gets one SIGTERM from us, and not the terminal's Ctrl-C as well.
            self._process = subprocess.Popen(self._command, env=self._variables, start_new_session=True)
        elif self._process.returncode is None and (code := self._process.poll()) is not None:
            if code < 0:
                common.print_note(f"The {self._name} was killed by signal {-code}. Starting another")
                self._process = None
            else:
                common.print_note(f"The {self._name} exited with status {code}. Save a change to start it again")

    def stop(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            _stop(process, self._stop_seconds)


def _edits(target: str | None) -> Iterator[str | None]:
    """Yield each changed file, or None twice a second. The first comes once watching has begun, so none is missed."""
    config = Path(os.environ[CONFIG_VARIABLE]).resolve() if os.environ.get(CONFIG_VARIABLE) else None
    places = {Path(__file__).resolve().parents[1] / "stack"} if target is None else {Path.cwd()}
    for file in (Path(target.rsplit(":", 1)[0]) if target else None, config):
        if file and file.is_file():
            places.add(file.resolve().parent)  # Editors replace a file, which ends a watch on the file itself.
    is_source = watchfiles.PythonFilter()
    try:
        for changes in watchfiles.watch(
            *places,
            watch_filter=lambda change, path: is_source(change, path) or Path(path) == config,
            rust_timeout=500,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            yield min((path for _, path in changes), default=None)
    except OSError as error:
        raise ConfigError(f"Cannot watch for edits ({error}): run this in your project's own directory") from None


def _left_to_the_stack(settings: Settings) -> list[str]:
    """The variables of those servers that the user has not pointed elsewhere."""
    chosen = Addresses(settings.kafka.bootstrap_servers, settings.mongo.uri).environment()
    named = "bootstrap_servers" in settings.kafka.model_fields_set, "uri" in settings.mongo.model_fields_set
    local = stack.environment() if (stack := read_addresses()) else {}
    return [name for name, given in zip(chosen, named, strict=True) if not given or chosen[name] == local.get(name)]


def _development_defaults(settings: Settings) -> dict[str, str]:
    defaults = {
        "log_format": "console",
        "metrics_host": "127.0.0.1",
        "metrics_port": settings.metrics_port if settings.metrics_port and is_free(settings.metrics_port) else 0,
        "drain_seconds": _DRAIN_SECONDS,
        # A page in development has a port of its own. It can read only what it has a token for.
        "allowed_origins": "*",
    }
    unset = {
        f"HEADRACE_{name.upper()}": str(value)
        for name, value in defaults.items()
        if name not in settings.model_fields_set
    }
    # Cached bytecode is checked by size and whole seconds, and would hide a quick one-character edit.
    return {**unset, "PYTHONDONTWRITEBYTECODE": "1"}
