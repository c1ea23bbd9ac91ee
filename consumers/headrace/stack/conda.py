"""A program that installs one conda-forge package. Progress goes to stderr, and a failure's cause to stdout.

It is a process of its own because Rattler's threads cannot be interrupted, and panic if Python exits under them.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

import rattler


async def _install(name: str, version: str, prefix: Path, *, alone: bool) -> None:
    cache = prefix.parent / "cache"
    client = rattler.Client.from_config(rattler.Config.load_from_default_locations("headrace"))
    records = await rattler.solve(
        ["conda-forge"],
        [f"{name} =={version}"],
        gateway=rattler.Gateway(cache_dir=cache / "index", client=client, show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    wanted = [record for record in records if not alone or record.name.normalized == name]
    await rattler.install(wanted, prefix, cache_dir=cache / "packages", client=client, execute_link_scripts=False)


def _main(name: str, version: str, prefix: str, scope: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(_install(name, version, Path(prefix), alone=scope == "alone"))
    except Exception as error:  # Rattler's errors share no base class.
        print(error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))
