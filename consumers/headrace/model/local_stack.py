"""Where the local stack keeps its files, and how other commands find its servers."""

import os
from pathlib import Path

import msgspec

HOME_VARIABLE = "HEADRACE_HOME"
ADDRESSES_FILE = "addresses.json"


class Addresses(msgspec.Struct, frozen=True):
    bootstrap_servers: str = "127.0.0.1:9092"
    mongo_uri: str = "mongodb://127.0.0.1:27017"

    def environment(self) -> dict[str, str]:
        return {"HEADRACE_KAFKA__BOOTSTRAP_SERVERS": self.bootstrap_servers, "HEADRACE_MONGO__URI": self.mongo_uri}


def home() -> Path:
    """The per-user directory for downloaded servers and the local stack's data."""
    if named := os.environ.get(HOME_VARIABLE):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "headrace"


def stack_directory() -> Path:
    return home() / "stack"


def read_addresses(directory: Path | None = None) -> Addresses | None:
    """The addresses that a stack was last given. They outlast `down`, so a worker may start before its stack."""
    try:
        return msgspec.json.decode(((directory or stack_directory()) / ADDRESSES_FILE).read_bytes(), type=Addresses)
    except (OSError, RuntimeError, msgspec.DecodeError):  # RuntimeError: a container's user may have no home.
        return None
