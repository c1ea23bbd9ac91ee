"""Two yardsticks on the same Kafka and MongoDB as Headrace: the plain pattern and the bare protocol."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from benchmarks.engines.base import Engine
from benchmarks.engines.baseline_worker import PARTITIONS, Message
from benchmarks.services import namespace
from benchmarks.workloads import Job, Workload, approval


class _Baseline(Engine):
    pattern: str

    async def start(self) -> None:
        assert self.services
        space = self.cleanup.enter_context(namespace(self.services))
        servers = space.addresses.bootstrap_servers
        self._database, self._topic = space.database, space.prefix + self.pattern
        admin = AdminClient({"bootstrap.servers": servers})
        admin.create_topics([NewTopic(self._topic, PARTITIONS)])[self._topic].result()
        self._producer = Producer({"bootstrap.servers": servers, "enable.idempotence": True, "log_level": 3})
        command = [sys.executable, "-m", "benchmarks.engines.baseline_worker", self.pattern, servers, self._topic]
        child = self.spawn(
            self.pattern, [*command, space.addresses.mongo_uri, space.database.name], stdout=subprocess.PIPE
        )
        self.workers = [child]
        assert child.process.stdout
        self._progress = asyncio.StreamReader(limit=2**22)
        pipe = os.fdopen(os.dup(child.process.stdout.fileno()), "rb")
        protocol = asyncio.StreamReaderProtocol(self._progress)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
        self.cleanup.callback(transport.close)
        self.versions = {"mongodb": space.database.client.server_info()["version"]}

    def _send(self, message: Message, partition: int) -> None:
        while True:
            try:
                return self._producer.produce(self._topic, msgspec.json.encode(message), message.id, partition)
            except BufferError:
                self._producer.poll(0.01)

    async def submit(self, workload: Workload, jobs: Sequence[Job]) -> None:
        # Dealt out evenly: in a short sample, hashing would leave some threads idle at the end.
        for number, job in enumerate(jobs):
            self._send(Message(job.id, workload.name, job.value), number % PARTITIONS)
            if workload.shape == "order":
                self._send(Message(job.id, workload.name, signal=approval(job)), number % PARTITIONS)
        await asyncio.to_thread(self._producer.flush, 60)

    async def wait(self, workload: Workload, jobs: Sequence[Job]) -> None:
        try:
            await self._progress.readexactly(len(jobs))
        except asyncio.IncompleteReadError:
            raise self.workers[0].failure("stopped") from None


class Plain(_Baseline):
    pattern = "plain"

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        where = {"_id": {"$gte": jobs[0].id, "$lte": jobs[-1].id}, "status": "COMPLETED"}
        return [run["result"] for run in self._database.runs.find(where, ["result"]).sort("_id")]


class Bare(_Baseline):
    pattern = "bare"

    async def results(self, jobs: Sequence[Job]) -> Sequence[object]:
        where = {"_id": {"$gte": jobs[0].id, "$lte": f"{jobs[-1].id}/~"}, "end": True}
        return [msgspec.json.decode(entry["result"]) for entry in self._database.journal.find(where).sort("_id")]
