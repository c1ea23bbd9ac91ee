"""Kafka and MongoDB for a benchmark, a topic prefix and database on them, and a Headrace worker."""

import http.client
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from confluent_kafka.admin import AdminClient
from pymongo import MongoClient
from pymongo.database import Database

from benchmarks.processes import HOST, BenchmarkError, Child, free_ports
from headrace.model.local_stack import Addresses
from headrace.model.runs import order_at
from headrace.stack.native import throwaway_stack

SHARED_VARIABLE = "BENCHMARK_USE_RUNNING_STACK"
# The local stack's cache of 1 GB is for a laptop. MongoDB's own default is about half of the machine's memory.
_CACHE_GB = max(1, min(4, psutil.virtual_memory().total // 2**32))


@dataclass(frozen=True)
class Services:
    addresses: Addresses
    # Process ids by component, for a Meter. Empty for servers that were already running.
    components: dict[str, list[int]] = field(default_factory=dict)


@contextmanager
def services() -> Iterator[Services]:
    """A throwaway Kafka and MongoDB; with `--use-running-stack`, the ones that the environment names."""
    if os.environ.get(SHARED_VARIABLE):
        try:
            named = Addresses(os.environ["HEADRACE_KAFKA__BOOTSTRAP_SERVERS"], os.environ["HEADRACE_MONGO__URI"])
        except KeyError as missing:
            raise BenchmarkError(f"--use-running-stack needs {missing}; `headrace stack env` prints it") from None
        yield Services(named)
        return
    with throwaway_stack(mongo_arguments=["--wiredTigerCacheSizeGB", str(_CACHE_GB)]) as stack:
        kafka = [server.pid for server in stack.kafka if server.pid]
        mongod = [server.pid for server in stack.mongo if server.pid]
        yield Services(stack.addresses, {"kafka": kafka, "mongod": mongod})


def durable_database(uri: str, name: str) -> Database[dict[str, Any]]:
    return MongoClient[dict[str, Any]](uri, w="majority", journal=True, readConcernLevel="majority")[name]


@dataclass(frozen=True)
class Namespace:
    """A topic prefix, a database and a directory for logs."""

    addresses: Addresses
    prefix: str
    database: Database[dict[str, Any]]
    directory: Path

    @property
    def settings(self) -> dict[str, Any]:
        """Keyword arguments for `headrace.Client` and `headrace.AsyncClient`."""
        return {
            "kafka": {"bootstrap_servers": self.addresses.bootstrap_servers, "topic_prefix": self.prefix},
            "mongo": {"uri": self.addresses.mongo_uri, "database": self.database.name},
        }

    @property
    def environment(self) -> dict[str, str]:
        names = {"HEADRACE_KAFKA__TOPIC_PREFIX": self.prefix, "HEADRACE_MONGO__DATABASE": self.database.name}
        return self.addresses.environment() | names

    def count(self, workflow: str, status: str = "COMPLETED", since_seconds: float = 0) -> int:
        """How many of a Headrace workflow's runs have that status, of those started since that Unix time."""
        where = {"workflow": workflow, "status": status, "order": {"$gte": order_at(int(since_seconds * 1000))}}
        return self.database.runs.count_documents(where, hint="by_workflow")


@contextmanager
def namespace(on: Services) -> Iterator[Namespace]:
    """A fresh namespace, whose topics and database are deleted afterwards."""
    name = f"bench{uuid.uuid4().hex[:8]}"
    database = durable_database(on.addresses.mongo_uri, name)
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as directory, database.client:
        try:
            yield Namespace(on.addresses, f"{name}.", database, Path(directory))
        finally:
            database.client.drop_database(name)
            admin = AdminClient({"bootstrap.servers": on.addresses.bootstrap_servers})
            if topics := [topic for topic in admin.list_topics(timeout=30).topics if topic.startswith(f"{name}.")]:
                for deletion in admin.delete_topics(topics).values():
                    deletion.result()


@contextmanager
def worker(
    app: str, space: Namespace, *, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Iterator[Child]:
    """A ready `headrace worker` for `module:attribute`."""
    (port,) = free_ports(1)
    probes = {"HEADRACE_METRICS_HOST": HOST, "HEADRACE_METRICS_PORT": str(port)}
    command = [sys.executable, "-m", "headrace", "worker", app, *arguments]
    with Child(
        command, space.directory / f"worker-{port}.log", {**space.environment, **probes, **(environment or {})}
    ) as child:
        child.wait_until(lambda: _ready(port))
        yield child


def _ready(port: int) -> bool:
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
