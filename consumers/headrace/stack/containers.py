"""Kafka and MongoDB in containers, for tests on a machine with a Docker engine. Needs the `containers` extra."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from headrace.model.local_stack import Addresses
from headrace.stack.install import KAFKA_VERSION, MONGODB_VERSION
from headrace.stack.kafka import cluster_properties
from headrace.stack.mongo import REPLICA_SET, form_replica_set
from headrace.stack.server import HOST, free_port


def docker_answers() -> bool:
    """Whether an engine runs on this machine. The ports of a remote one would not be on our loopback."""
    try:
        import docker

        with closing(docker.from_env(timeout=5)) as client:
            return bool(client.api.base_url.startswith("http+docker://local") and client.ping())
    except Exception:  # No extra, no socket, no permission or no answer: each means the native stack.
        return False


@contextmanager
def container_stack(*, mongo_arguments: Sequence[str] = ()) -> Iterator[Addresses]:
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    # Kafka tells clients its own address, so the port must be known before it starts.
    kafka_port = free_port()
    mongo_port = free_port(besides=[kafka_port])
    properties = {
        **cluster_properties(1),
        "node.id": 1,
        "listeners": "PLAINTEXT://:9092,CONTROLLER://:9093,INSIDE://:9094",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{kafka_port},INSIDE://localhost:9094",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,INSIDE:PLAINTEXT",
        "inter.broker.listener.name": "INSIDE",
        "controller.quorum.voters": "1@localhost:9093",
    }
    kafka = DockerContainer(f"apache/kafka:{KAFKA_VERSION}")
    for name, value in properties.items():
        kafka.with_env(f"KAFKA_{name.upper().replace('.', '_')}", str(value))
    kafka.waiting_for(LogMessageWaitStrategy("Kafka Server started"))
    mongo = DockerContainer(f"mongo:{MONGODB_VERSION}")
    mongo.with_command(["--replSet", REPLICA_SET, "--bind_ip_all", *mongo_arguments])
    # Docker takes an (address, port) pair, which keeps these servers, that ask for no password, on loopback.
    kafka.with_bind_ports(9092, (HOST, kafka_port))  # type: ignore[arg-type]
    mongo.with_bind_ports(27017, (HOST, mongo_port))  # type: ignore[arg-type]
    with mongo, kafka:
        form_replica_set([f"{HOST}:{mongo_port}"], members=["localhost:27017"])
        yield Addresses(f"{HOST}:{kafka_port}", f"mongodb://{HOST}:{mongo_port}/?directConnection=true")
