"""A throwaway PostgreSQL for DBOS."""

import os
import pwd
import shutil
import signal
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

from benchmarks import tools
from benchmarks.processes import HOST, Child, free_ports

# fsync and synchronous_commit keep their defaults, which are on.
_SETTINGS = ("shared_buffers=512MB", "max_wal_size=4GB", "max_connections=200", "unix_socket_directories=")


async def start_postgresql(cleanup: ExitStack | AsyncExitStack, directory: Path) -> tuple[str, Child]:
    """Its URL and its process, which `cleanup` ends."""
    data = directory / "data"
    data.mkdir(mode=0o700)
    account: dict[str, Any] = {}
    prefix = None
    if os.geteuid() == 0:
        # PostgreSQL refuses to run as root, and another user cannot reach root's tools directory.
        nobody = pwd.getpwnam("nobody")
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        prefix = directory / "postgresql"
        directory.chmod(0o755)
        shutil.chown(data, nobody.pw_uid, nobody.pw_gid)
    programs = await tools.conda_package("postgresql", tools.POSTGRESQL_VERSION, prefix)
    initdb = [programs / "initdb", "-D", data, "-U", "bench", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
    setup = cleanup.enter_context(Child(initdb, directory / "initdb.log", cwd=data, **account))
    if setup.process.wait():
        raise setup.failure("failed")
    (port,) = free_ports(1)
    command = [programs / "postgres", "-D", data, "-h", HOST, "-p", port, *(f"--{each}" for each in _SETTINGS)]
    server = cleanup.enter_context(Child(command, directory / "postgres.log", cwd=data, **account))
    # Unlike SIGKILL, an immediate shutdown frees the shared memory.
    cleanup.callback(server.process.wait)
    cleanup.callback(server.process.send_signal, signal.SIGQUIT)
    server.wait_for_log("ready to accept connections")
    return f"postgresql+psycopg://bench@{HOST}:{port}/bench", server
