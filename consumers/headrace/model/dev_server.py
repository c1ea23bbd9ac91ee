"""Where `headrace dev` serves and the key that it has made, so that scripts which use its database need neither."""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.model.local_stack import home, stack_directory


def dev_url(mongo_uri: str, database: str) -> str | None:
    try:
        return _file(mongo_uri, database).read_text() or None
    except (OSError, RuntimeError, ValueError):  # RuntimeError: a container's user may have no home.
        return None


@contextmanager
def announced(url: str, mongo_uri: str, database: str) -> Iterator[None]:
    with suppress(OSError, RuntimeError):
        (file := _file(mongo_uri, database)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(url)
    try:
        yield
    finally:
        # A later `headrace dev` may have taken over.
        if dev_url(mongo_uri, database) == url:
            _file(mongo_uri, database).unlink(missing_ok=True)


def dev_key(database: str) -> str | None:
    """The master key of one of the local stack's databases."""
    try:
        return _key_file(database).read_text() or None
    except (OSError, RuntimeError, ValueError):
        return None


def make_dev_key(database: str) -> None:
    if dev_key(database) is None:
        (file := _key_file(database)).touch(0o600)
        file.write_text(base64.b64encode(os.urandom(32)).decode())


def _key_file(database: str) -> Path:
    return stack_directory() / f"{database}.key"


def _file(mongo_uri: str, database: str) -> Path:
    """Named by a hash, since a URI may hold a password."""
    return home() / "dev" / hashlib.sha256(f"{mongo_uri} {database}".encode(errors="replace")).hexdigest()[:16]
