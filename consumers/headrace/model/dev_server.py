"""Where `headrace dev` serves, so that scripts which use its database need no `public_url`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.model.local_stack import home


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


def _file(mongo_uri: str, database: str) -> Path:
    """Named by a hash, since a URI may hold a password."""
    return home() / "dev" / hashlib.sha256(f"{mongo_uri} {database}".encode(errors="replace")).hexdigest()[:16]
