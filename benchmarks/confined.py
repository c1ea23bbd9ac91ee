"""Measures one engine in a network namespace that has loopback and nothing else.

Restate's server asks GitHub for its latest release at every start, and no setting turns that off.
"""

import asyncio
import fcntl
import json
import pickle
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from benchmarks.processes import ROOT, BenchmarkError, Child
from benchmarks.results import Results

_UNSHARE = ("unshare", "--net", "--map-root-user")
_SET_INTERFACE_FLAGS = 0x8914
_UP = 1


async def run_confined(measure: Callable[..., Coroutine[Any, Any, None]], results: Results, *arguments: object) -> None:
    """Await `measure(results, *arguments)` in a confined process, and take over what it saved."""
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        raise BenchmarkError("`unshare --net` does not work here; --unconfined lets the server check for a new release")
    results.save()
    log = results.path.with_suffix(".log")
    with Child([*_UNSHARE, sys.executable, "-m", __name__], log, stdin=subprocess.PIPE, stdout=None, cwd=ROOT) as child:
        await asyncio.to_thread(child.process.communicate, pickle.dumps((measure, results, *arguments)))
    results.data = json.loads(results.path.read_text())
    if child.process.returncode:
        raise child.failure("failed")
    log.unlink()


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    function, *given = pickle.load(sys.stdin.buffer)
    uvloop.run(function(*given))
