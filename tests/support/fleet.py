"""Worker processes that a test can kill, freeze, drain and watch."""

import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ledger
from tests.support.processes import HEADRACE, ROOT, environment
from tests.support.waiting import wait_for


class Worker:
    """One replica. Like a pod, it keeps its name and its log across restarts."""

    def __init__(self, command, variables, log_file, *, restart=False):
        self.command, self.variables, self.log_file = command, variables, log_file
        self.restart = restart
        self.exit_codes = []
        self._lock = threading.Lock()
        self._spawn()

    @property
    def pid(self):
        return self.process.pid

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def events(self, event=None, *, since=0):
        """Its JSON log lines, or those with this event name."""
        found = []
        for line in self.log_file.read_bytes()[since:].splitlines():
            with suppress(ValueError):
                found += [json.loads(line)] if line.startswith(b"{") else []
        return [entry for entry in found if event in (None, entry.get("event"))]

    @property
    def metrics_port(self):
        def announced():
            assert self.alive or self.restart, f"The worker exited with {self.process.returncode}:\n{self.log}"
            started = self.events("worker.started", since=self._log_offset)
            return next((entry["metrics_port"] for entry in started if entry.get("metrics_port")), None)

        return wait_for(announced, what=f"{self.log_file.stem} to start")

    def get(self, path):
        """The status and text of a page on its metrics port; status 0 if nothing answers."""
        connection = HTTPConnection("127.0.0.1", self.metrics_port, timeout=20)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, HTTPException) as error:
            return 0, str(error)
        finally:
            connection.close()

    def wait_ready(self, timeout=90):
        wait_for(lambda: self.get("/readyz")[0] == 200, timeout, what=f"{self.log_file.stem} to be ready", interval=0.1)
        return self

    def metrics(self):
        """Every sample, each with a `name`, `labels` and a `value`."""
        status, text = self.get("/metrics")
        assert status == 200, text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, /, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(s.value for s in self.metrics() if s.name == name and labels.items() <= s.labels.items())

    def kill(self):
        """SIGKILL it and its children, as when a pod dies. It comes back if it was started with `restart`."""
        with self._lock:
            self._signal_all(signal.SIGKILL)
            self.process.wait()

    def terminate(self, *, wait=True, timeout=60):
        """SIGTERM it for good. Returns its exit code if it waits."""
        with self._lock:
            self.restart = False
            self.process.terminate()
        return self.wait(timeout) if wait else None

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def freeze(self):
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def supervise(self):
        with self._lock:
            if not self.alive and not self._collected:
                self._signal_all(signal.SIGKILL)
                self._collected = True
                self.exit_codes.append(self.process.returncode)
                if self.restart:
                    self._spawn()

    def _spawn(self):
        with self.log_file.open("ab") as log:
            self._log_offset, self._collected = log.tell(), False
            self.process = subprocess.Popen(
                self.command,
                env=self.variables,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _signal_all(self, number):
        if self._collected:  # Its number may be another process's by now.
            return
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.pid).children(recursive=True) if self.alive else ():
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


class Fleet:
    """Starts workers on one topic prefix and database, and kills them all when it is closed."""

    def __init__(self, settings, directory):
        self.settings = settings
        self.directory = directory
        self.ledger = ledger.Ledger(directory / "ledger.jsonl")
        self.workers = []
        self._closed = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def start(self, app, *args, ready=True, restart=False, env=None, **overrides):
        """Run `headrace worker APP *args`. Overrides are given as to `load_settings`."""
        variables = environment(self.settings, **{"log_format": "json", **overrides})
        variables |= {ledger.VARIABLE: str(self.ledger.path), **{k: str(v) for k, v in (env or {}).items()}}
        log_file = self.directory / f"worker-{len(self.workers) + 1}.log"
        worker = Worker([*HEADRACE, "worker", str(app), *map(str, args)], variables, log_file, restart=restart)
        self.workers.append(worker)
        return worker.wait_ready() if ready else worker

    def start_many(self, count, app, *args, **options):
        workers = [self.start(app, *args, ready=False, **options) for _ in range(count)]
        return [worker.wait_ready() for worker in workers]

    def worker_of(self, pid):
        """The worker whose present process has this id, as a ledger entry gives it."""
        return next(worker for worker in self.workers if worker.pid == pid)

    def metric(self, name, /, **labels):
        return sum(worker.metric(name, **labels) for worker in self.workers if worker.alive)

    def log_tails(self, lines=60):
        return {str(worker.log_file): "\n".join(worker.log.splitlines()[-lines:]) for worker in self.workers}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._supervisor.join()
        for worker in self.workers:
            worker.kill()

    def _supervise(self):
        while not self._closed.wait(0.1):
            for worker in list(self.workers):
                worker.supervise()
