"""A `headrace serve` that asks for keys, as any that is not on loopback does."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.processes import Child, free_ports, listening
from benchmarks.services import Namespace


class Server(NamedTuple):
    pid: int
    port: int
    key: str


@contextmanager
def server(space: Namespace, *key_scope: str) -> Iterator[Server]:
    command, (port,) = [sys.executable, "-m", "headrace"], free_ports(1)
    key = subprocess.check_output(
        [*command, "keys", "create", *key_scope], env=os.environ | space.environment, stderr=subprocess.DEVNULL
    )
    with Child([*command, "serve", "--port", port], space.directory / "serve.log", space.environment) as child:
        child.wait_until(lambda: listening(port))
        yield Server(child.pid, port, key.decode().strip())
