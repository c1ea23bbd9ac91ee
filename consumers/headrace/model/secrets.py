"""What a workspace's secret may be, and which hosts it may go to."""

import ipaddress
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from headrace.model.errors import BadInput, Code

SECRETS_A_WORKSPACE = 100
# Anything shorter would be found, and scrubbed, all over an answer.
_LEAST_CHARACTERS = 4
_MOST_BYTES = 8192
_MOST_HOSTS = 20
_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_HOST = re.compile(r"(?P<any>\*\.)?(?P<name>[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])\.?(:(?P<port>[0-9]{1,5}))?")


def check_secret_name(name: object) -> str:
    """Errors do not quote it, since a value may have been given in its place."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise BadInput(Code.INVALID_INPUT, "a secret's name has up to 64 letters, digits and _, and no digit first")
    return name


def encode_secret(value: object) -> bytes:
    if not isinstance(value, str) or len(value.strip()) < _LEAST_CHARACTERS:
        raise BadInput(Code.INVALID_INPUT, f"a secret's value is text of at least {_LEAST_CHARACTERS} characters")
    try:
        data = value.encode()
    except UnicodeEncodeError:
        data = b""
    if not data:
        raise BadInput(Code.INVALID_INPUT, "a secret's value is not valid Unicode")
    if len(data) > _MOST_BYTES:
        raise BadInput(Code.LIMIT_EXCEEDED, f"a secret's value may have {_MOST_BYTES:,} bytes")
    return data


def check_hosts(hosts: Iterable[str] | str) -> list[str]:
    """The hosts in the form that `may_go_to` compares."""
    listed = [hosts] if isinstance(hosts, str) else list(hosts)
    if not 1 <= len(listed) <= _MOST_HOSTS:
        raise BadInput(Code.INVALID_INPUT, f"a secret lists 1 to {_MOST_HOSTS} hosts that it may go to")
    return list(dict.fromkeys(_host(each, number) for number, each in enumerate(listed, 1)))


def _host(text: object, number: int) -> str:
    found = _HOST.fullmatch(text.strip().lower()) if isinstance(text, str) and len(text) < 270 else None
    # A wildcard over one label would be all of .com.
    if found and int(found["port"] or 0) < 2**16 and not (found["any"] and "." not in found["name"]):
        with suppress(ValueError):
            port = f":{int(found['port'])}" if found["port"] else ""
            return (found["any"] or "") + _plain(found["name"].strip("[]")) + port
    raise BadInput(
        Code.INVALID_INPUT,
        f"host {number} must be like api.example.com, *.example.com or localhost:8000, "
        "in ASCII and with no https:// or path",
    )


def _plain(host: str) -> str:
    return f"[{ipaddress.IPv6Address(host)}]" if ":" in host else host.removesuffix(".")


def may_go_to(hosts: Collection[str], host: str, port: int) -> bool:
    """`host` is a URL's, in lower-case ASCII. A listed host with no port stands for every port."""
    spellings = (name := _plain(host), f"{name}:{port}")
    return any(
        spelling.endswith(each[1:]) if each.startswith("*.") else spelling == each
        for each in hosts
        for spelling in spellings
    )
