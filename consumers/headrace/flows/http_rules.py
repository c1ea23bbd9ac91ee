"""What can be known of an `http` step before it runs. The step applies the same rules to what expressions give."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from headrace.flows.places import Path
from headrace.flows.templates import Expression, Secret, Template

BODIES = ("json", "form", "text")
NOT_A_URL = "must begin with https:// or http://, and then a host"
SECRET_IN_HOST = "a secret cannot be part of a host's name, which is looked up in the open"
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# They say where a request goes and where it ends.
_NOT_A_FLOWS = re.compile("host|content-length|transfer-encoding|connection|upgrade|te|trailer|expect|proxy-.*")
# What stand for a value and a secret while a text is looked at. Both would do as a port.
_VALUE, _SECRET = "0", "00000000"


def fault_in_header(name: str, value: str) -> str | None:
    if not _TOKEN.fullmatch(name):
        return "a header's name has letters, digits and hyphens, with no space or colon"
    if _NOT_A_FLOWS.fullmatch(name.lower()):
        return f"the header {name} cannot be set"
    if _CONTROL.search(value.strip()):
        return f"the header {name} has a line break or another control character in its value"
    return None


def faults_in_http(options: dict[str, Any]) -> Iterator[tuple[Path, str]]:
    bodies = [key for key in BODIES if key in options]
    if len(bodies) > 1:
        yield (bodies[1],), f"a request has one body, and this has {' and '.join(bodies)}"
    if bodies and (method := options.get("method", "").upper()) in ("GET", "HEAD"):
        yield (bodies[0],), f"a {method} request has no body; use `query`, or another method"
    if fault := _fault_in_url(_parts_of(options["url"])):
        yield ("url",), fault
    for key in (key for key in ("query", "headers", "form") if key in options):
        if isinstance(given := options[key], str):
            if [type(part) for part in _parts_of(given)] not in ([], [Expression]):
                yield (key,), "this must be a map, or one ${{ }} that gives a map"
        elif key == "headers":
            for name, value in given.items():
                if fault := fault_in_header(name, _sample(_parts_of(value)) if isinstance(value, str) else ""):
                    yield (key, name), fault


def _parts_of(text: str) -> tuple[str | Expression | Secret, ...]:
    """None for a `${{` that is not closed, which is reported elsewhere."""
    try:
        return Template(text, ()).parts
    except ValueError:
        return ()


def _sample(parts: tuple[str | Expression | Secret, ...]) -> str:
    return "".join(part if isinstance(part, str) else _SECRET if type(part) is Secret else _VALUE for part in parts)


def _fault_in_url(parts: tuple[str | Expression | Secret, ...]) -> str | None:
    if not parts or not isinstance(parts[0], str):
        return f"a URL {NOT_A_URL}; a ${{{{ }}}} is percent-encoded unless it is the whole URL" if parts[1:] else None
    try:
        url = urlsplit(_sample(parts).strip())
        _ = url.port
    except ValueError:
        return "this URL's host or port is not valid"
    if url.scheme not in ("http", "https") or not url.hostname:
        return f"a URL {NOT_A_URL}"
    return SECRET_IN_HOST if Secret in map(type, parts) and _SECRET in url.netloc.rpartition("@")[2] else None
