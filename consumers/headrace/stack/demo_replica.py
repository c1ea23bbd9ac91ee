"""A worker of the demo. It ends when the demo does, however that ends."""

import os
import runpy
import subprocess
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Self

from headrace.model.settings import Settings
from headrace.stack import demo_app
from headrace.stack.files import StackError
from headrace.stack.server import HOST, free_port


class Replica:
    def __init__(self, name: str, settings: Settings, directory: Path, ledger: Path) -> None:
        self.name = name
        self._port = free_port()
        self._log = directory / f"{name}.log"
        # The user's own settings must not point the demo at their servers.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HEADRACE_", "ENV_WORKFLOW_"))}
        variables = {
            "HEADRACE_KAFKA__BOOTSTRAP_SERVERS": settings.kafka.bootstrap_servers,
            "HEADRACE_KAFKA__TOPIC_PREFIX": settings.kafka.topic_prefix,
            "HEADRACE_MONGO__URI": settings.mongo.uri,
            "HEADRACE_MONGO__DATABASE": settings.mongo.database,
            "HEADRACE_METRICS_HOST": HOST,
            "HEADRACE_METRICS_PORT": str(self._port),
            demo_app.LEDGER_VARIABLE: str(ledger),
        }
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, "worker", f"{demo_app.__name__}:app"],
                env=inherited | variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_ready(self) -> bool:
        with closing(HTTPConnection(HOST, self._port, timeout=2)) as connection:
            try:
                connection.request("GET", "/readyz")
                return connection.getresponse().status == 200
            except OSError:
                return False

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StackError(f"{self.name} exited by itself with status {status}: {last[:500]}")

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    runpy.run_module("headrace", run_name="__main__")
