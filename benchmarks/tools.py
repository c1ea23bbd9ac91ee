"""Fetches the peers, pinned, into the per-user tools directory."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import rattler

from benchmarks.processes import BenchmarkError
from headrace.stack.install import tools_directory

RESTATE_VERSION = "1.8.1"
POSTGRESQL_VERSION = "18.6"
TEMPORAL_CLI_VERSION = "1.7.0"
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def _once(name: str, install: Callable[[Path], None]) -> Path:
    directory = tools_directory() / name
    if not (directory / ".installed").exists():
        print(f"Installing {name} into {tools_directory()} (once)", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        install(directory)
        (directory / ".installed").touch()
    return directory


def enter_peer_environment() -> None:
    """Run this command again in the peers' virtualenv, unless it is there already."""
    project = sysconfig.get_path("purelib")

    def install(directory: Path) -> None:
        python = directory / "bin" / "python"
        uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
        subprocess.run([sys.executable, "-m", "venv", *(["--without-pip"] if uv else []), directory], check=True)
        pip = [uv, "pip", "install", "--python", str(python)] if uv else [str(python), "-m", "pip", "install"]
        subprocess.run([*pip, "--quiet", "-r", _REQUIREMENTS], check=True)
        # Headrace and its dependencies stay where they are, and come second on the path.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
        (packages / "project.pth").write_text(f"import site; site.addsitedir({project!r})\n")

    if not Path(sys.prefix).name.startswith("benchmark-peers-"):
        digest = hashlib.sha256(_REQUIREMENTS.read_bytes() + f"{project}{sys.version}".encode()).hexdigest()[:10]
        python = _once(f"benchmark-peers-{digest}", install) / "bin" / "python"
        os.execv(python, [str(python), "-m", "benchmarks", *sys.argv[1:]])


def restate_server() -> Path:
    machine = "x64" if platform.machine() == "x86_64" else "arm64"
    package = f"@restatedev/restate-server-{sys.platform}-{machine}"

    def install(directory: Path) -> None:
        if not shutil.which("npm"):
            raise BenchmarkError("Restate's server is an npm package, and npm is not on the PATH")
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        subprocess.run(["npm", "install", *quiet, "--prefix", directory, f"{package}@{RESTATE_VERSION}"], check=True)

    return _once(f"restate-{RESTATE_VERSION}", install) / "node_modules" / package / "bin" / "restate-server"


async def conda_package(name: str, version: str, prefix: Path | None = None) -> Path:
    """The `bin` directory of a conda-forge package. Installed into `prefix`, if given, from the same cache."""
    prefix = prefix or tools_directory() / f"{name}-{version}"
    if not (prefix / ".installed").exists():
        cache = tools_directory() / "cache"
        client = rattler.Client.from_config(rattler.Config.load_from_default_locations("headrace"))
        gateway = rattler.Gateway(cache_dir=cache / "index", client=client)
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(
            ["conda-forge"], [f"{name} =={version}"], gateway=gateway, virtual_packages=machine
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", client=client, show_progress=False)
        (prefix / ".installed").touch()
    return prefix / "bin"
