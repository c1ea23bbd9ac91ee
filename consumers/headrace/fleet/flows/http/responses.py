"""Reading an answer within its limits, and making a step's value of it."""

import re
import zlib
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import httpcore

from headrace.fleet.flows.http.errors import HttpRefused
from headrace.fleet.flows.http.scrubbing import Scrubber
from headrace.model import payloads
from headrace.model.errors import BadInput

BODY_BYTES = 1_000_000
RETRY_AFTER_SECONDS = 3600
# Levels of nesting that are left for what holds the value.
_ROOM = 20
# Python has codecs that are no character sets, and some take quadratic time.
_CHARSET = re.compile(
    r"charset=\"?(utf-16(?:[lb]e)?|iso-8859-(?:[1-9]|1[013-6])|latin1|windows-125[0-8]|shift_jis|euc-(?:jp|kr)|gbk|gb2312"
    r"|gb18030|big5|koi8-[ru])\b",
    re.ASCII,
)


class Answer(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes = b""

    @classmethod
    def to(cls, response: httpcore.Response) -> "Answer":
        return cls(response.status, [(k.decode(), v.decode(errors="replace")) for k, v in response.headers])

    def header(self, name: str) -> str:
        return ", ".join(value for key, value in self.headers if key.lower() == name)

    @property
    def size(self) -> int:
        return len(self.body) + sum(len(name) + len(value) for name, value in self.headers)

    def retry_after_seconds(self, now_ms: int) -> float | None:
        text, seconds = self.header("retry-after").strip()[:50], 0.0
        with suppress(ValueError, OverflowError):
            seconds = mktime_tz(date) - now_ms / 1000 if (date := parsedate_tz(text)) else float(text)
        return min(max(seconds, 1), RETRY_AFTER_SECONDS) if seconds > 0 else None

    def value(self, scrub: Scrubber) -> dict[str, Any]:
        charset = _CHARSET.search(self.header("content-type").lower())
        text = self.body.decode(charset[1] if charset else "utf-8-sig", errors="replace")
        json = _json_of(text)
        # The second pass finds a secret that is a number, or is JSON itself.
        if (scrubbed := scrub(text if json is None else scrub.in_json(text))) != text:
            json = _json_of(scrubbed)
        texts = scrub.each([text for pair in self.headers for text in pair])
        headers: dict[str, list[str]] = {}
        for name, value in zip(texts[::2], texts[1::2], strict=True):
            headers.setdefault(name.lower(), []).append(value)
        joined = {name: ", ".join(values) for name, values in headers.items()}
        return {"status": self.status, "headers": joined, "text": scrubbed, "json": json}


def _json_of(text: str) -> Any:
    data = text.encode()
    try:
        payloads.check_limits(data, "the answer", envelope=-_ROOM, large=True)
        return payloads.decode(data)
    except BadInput:
        return None


async def read_body(response: httpcore.Response, encoding: str) -> bytes:
    """No more than the limit is ever decompressed."""
    encoding = encoding.strip().lower()
    # It takes both gzip's header and zlib's.
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ("gzip", "x-gzip", "deflate") else None
    body, received = bytearray(), 0
    async for chunk in response.aiter_stream():
        if chunk and inflater is None and encoding not in ("", "identity"):
            raise HttpRefused("the answer has a Content-Encoding other than gzip")
        received += len(chunk)
        try:
            body += inflater.decompress(chunk, BODY_BYTES + 1 - len(body)) if inflater else chunk
        except zlib.error:
            raise HttpRefused("the answer is not compressed as its Content-Encoding says") from None
        if max(len(body), received) > BODY_BYTES:
            raise HttpRefused(f"an answer may have {BODY_BYTES // 1_000_000} MB, once it is decompressed")
    if inflater and received and (not inflater.eof or inflater.unused_data):
        raise HttpRefused("the answer's compressed data ends too early or too late")
    return bytes(body)
