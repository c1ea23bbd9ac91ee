"""MongoDB servers that one test has to itself, so that it may break them."""

from contextlib import ExitStack, contextmanager

from headrace.stack.mongo import REPLICA_SET, MongoServer, form_replica_set
from headrace.stack.server import HOST, free_port
from tests.support.services import FAILPOINTS


@contextmanager
def own_replica_set(directory, *arguments, members=1):
    """Gives the URI."""
    with ExitStack() as running:
        ports = []
        for number in range(members):
            ports.append(free_port(besides=ports))
            server = MongoServer(directory / f"mongo-{number}", ports[-1], [*FAILPOINTS, *arguments])
            server.configure()
            running.callback(server.kill)
            server.start()
        addresses = [f"{HOST}:{port}" for port in ports]
        form_replica_set(addresses)
        yield f"mongodb://{','.join(addresses)}/?replicaSet={REPLICA_SET}"
