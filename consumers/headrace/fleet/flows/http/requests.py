"""Making a request of a step's options, and the next one of a redirect. Secrets are put in here, and nowhere else."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode

import httpx
import msgspec

from headrace.fleet.flows.http.errors import HttpRefused
from headrace.flows.http_rules import BODIES, NOT_A_URL, SECRET_IN_HOST, fault_in_header
from headrace.flows.templates import Secret, WithSecrets
from headrace.flows.values import as_text, kind_of

Options = Mapping[str, Any]

_SECRET_CHARACTERS = 100_000
_HEADERS = 100
_HOST = re.compile(rb"[a-z0-9_.:-]{1,254}", re.IGNORECASE)
_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded", "text": "text/plain; charset=utf-8"}


def secrets_in(value: Any) -> Iterator[str]:
    if type(value) is WithSecrets:
        yield from (part.name for part in value.parts if isinstance(part, Secret))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) in (WithSecrets, dict, list):
                yield from secrets_in(item)


def method_of(options: Options) -> str:
    return str(options.get("method", "POST" if any(key in options for key in BODIES) else "GET")).upper()


def port_of(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def parse_url(text: str, what: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = base.join(text) if base else httpx.URL(text)
        # Reading `host` decodes it, which may fail.
        is_whole = url.scheme in ("http", "https") and url.host
    except (httpx.InvalidURL, ValueError):
        raise HttpRefused(f"{what} is not a valid URL") from None
    if not is_whole:
        raise HttpRefused(f"{what} {NOT_A_URL}")
    if not _HOST.fullmatch(url.raw_host) or not (url.port is None or 0 < url.port < 2**16):
        raise HttpRefused(f"{what} has a host or a port that is not valid")
    return url


def url_of(given: Any, value_of: Callable[[str], str]) -> httpx.URL:
    if type(given) is not WithSecrets:
        if not isinstance(given, str):
            raise HttpRefused(f"`url` gave {kind_of(given)}, not text")
        return parse_url(given.strip(), "`url`")
    if len(given.parts) == 1:
        return url_of(_completed(given, value_of), value_of)
    url = url_of(_completed(given, lambda name: quote(value_of(name), safe="")), value_of)
    if url.netloc != url_of(_completed(given, lambda _: "1"), value_of).netloc:
        raise HttpRefused(SECRET_IN_HOST)
    return url


def _completed(text: WithSecrets, value_of: Callable[[str], str]) -> str:
    return "".join(part if isinstance(part, str) else value_of(part.name) for part in text.parts)


class Requests:
    """`secrets` are the values of those that the options name."""

    def __init__(self, options: Options, secrets: Mapping[str, str], idempotency_key: str) -> None:
        if sum(len(secrets[name]) for name in secrets_in(options)) > _SECRET_CHARACTERS:
            raise HttpRefused(f"the secrets in a request may come to {_SECRET_CHARACTERS:,} characters")
        self._options = options
        self._secrets = secrets
        self._body = next((key for key in BODIES if key in options), None)
        self._usual = {
            "User-Agent": "Headrace",
            "Accept": "*/*",
            "Accept-Encoding": "gzip",
            "Idempotency-Key": idempotency_key,
        }

    def first(self) -> httpx.Request:
        url = url_of(self._options["url"], self._secrets.__getitem__)
        if query := self._encoded("query"):
            url = parse_url(str(url.copy_with(query=None, fragment=None)) + _joined(url.query.decode(), query), "`url`")
        headers = self._own_headers(with_body=True)
        if url.userinfo:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        if len(given := self._map("headers")) > _HEADERS:
            raise HttpRefused(f"a request may have {_HEADERS} headers")
        for name, value in given.items():
            if fault := fault_in_header(name := as_text(name), text := self._text(value)):
                raise HttpRefused(fault)
            if value is not None:
                headers[name] = text.strip()
        return _request(method_of(self._options), url, headers, self._content())

    def redirected(self, request: httpx.Request, status: int, location: str, *, echoes: bool) -> httpx.Request:
        """`echoes` says whether the location has a secret in it."""
        url = parse_url(location, "the target of its redirect", request.url)
        is_repeated = status in (307, 308) or request.method == "HEAD" or (status != 303 and request.method != "POST")
        content = request.content if is_repeated else b""
        if _is_same_host(request.url, url):
            headers = request.headers.copy()
            for name in ("Host", "Content-Length", *(() if is_repeated else ("Content-Type",))):
                headers.pop(name, None)
        elif echoes or (content and any(secrets_in(self._options[self._body or ""]))):
            raise HttpRefused("it redirects to another host, and a secret would go with the request")
        else:
            headers = self._own_headers(with_body=bool(content))
        return _request(request.method if is_repeated else "GET", url, headers, content)

    def _own_headers(self, *, with_body: bool) -> httpx.Headers:
        kind = {"Content-Type": _TYPES[self._body]} if self._body and with_body else {}
        return httpx.Headers(self._usual | kind, encoding="utf-8")

    def _content(self) -> bytes:
        if self._body == "json":
            return msgspec.json.encode(self._json(self._options["json"]))
        return (self._encoded("form") if self._body == "form" else self._text(self._options.get("text"))).encode()

    def _map(self, key: str) -> Mapping[Any, Any]:
        if not isinstance(given := self._options.get(key), dict | None):
            raise HttpRefused(f"`{key}` gave {kind_of(given)}, not a map")
        return given or {}

    def _encoded(self, key: str) -> str:
        """A list repeats its name, and null is left out."""
        pairs = [
            (as_text(name), self._text(item))
            for name, value in self._map(key).items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]
        return urlencode(pairs, quote_via=quote) if key == "query" else urlencode(pairs)

    def _text(self, value: Any) -> str:
        if type(value) is WithSecrets:
            return _completed(value, self._secrets.__getitem__)
        return msgspec.json.encode(self._json(value)).decode() if isinstance(value, dict | list) else as_text(value)

    def _json(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, dict):
            return {as_text(key): self._json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._json, value))
        # Money is a JSON number, with all its digits.
        if isinstance(number := value.to_decimal() if hasattr(value, "to_decimal") else value, Decimal):
            return msgspec.Raw(as_text(number).encode()) if number.is_finite() else None
        return self._text(value)


def _joined(own: str, more: str) -> str:
    return f"?{own}&{more}" if own else f"?{more}"


def _request(method: str, url: httpx.URL, headers: httpx.Headers, content: bytes) -> httpx.Request:
    return httpx.Request(method, url.copy_with(userinfo=b""), headers=headers, content=content or None)


def _is_same_host(old: httpx.URL, new: httpx.URL) -> bool:
    """Another port, or a step down from https, counts as another host."""
    is_upgrade = (old.scheme, old.port, new.scheme, new.port) == ("http", None, "https", None)
    return old.raw_host == new.raw_host and (is_upgrade or (old.scheme, old.port) == (new.scheme, new.port))
