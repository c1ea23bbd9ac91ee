"""Reading requests' bodies, within a bound on each and on all that are held at once."""

from collections import Counter

from starlette.types import Receive

from headrace.model.errors import Code
from headrace.model.payloads import MAX_LARGE_BYTES
from headrace.web.problems import ProblemError

MAX_BODY_BYTES = 1_000_000
# For the routes that take a large value.
MAX_LARGE_BODY_BYTES = MAX_LARGE_BYTES + 100_000
# These are not counted, so they are never refused: the number of connections bounds them.
SMALL_BODY_BYTES = 16_384
MAX_HELD_BYTES = 72_000_000
# A workspace's only body may be larger.
MAX_WORKSPACE_BYTES = 24_000_000
_YAML = (b"application/yaml", b"application/x-yaml", b"text/yaml")


class HeldBody:
    """One request's body. It counts in `held`, which all requests share, until it is freed."""

    def __init__(self, held: Counter[str | None]) -> None:
        self._held = held
        self._workspace: str | None = None
        self._counted_bytes = 0
        self.most_bytes = MAX_BODY_BYTES
        self.may_be_yaml = False

    async def read(self, headers: dict[bytes, bytes], receive: Receive, workspace: str | None) -> bytes:
        """Read the body within the limits. `workspace` is the one that the caller's key is confined to."""
        kind = headers.get(b"content-type")
        kinds = (b"application/json", *(_YAML if self.may_be_yaml else ()))
        if kind is not None and kind.partition(b";")[0].strip().lower() not in kinds:
            raise _not_json(self.may_be_yaml)
        body = await self.read_any(headers, receive, workspace)
        if body and kind is None:
            raise _not_json(self.may_be_yaml)
        return body

    async def read_any(self, headers: dict[bytes, bytes], receive: Receive, workspace: str | None) -> bytes:
        """As `read`, whatever its content type."""
        self._workspace = workspace
        self._make_room(int(headers.get(b"content-length", 0)))
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ProblemError(400, Code.INVALID_JSON, "The connection closed before the body ended")
            body += message.get("body", b"")
            self._make_room(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def free(self) -> None:
        if self._counted_bytes:
            self._count(0)

    def _make_room(self, size_bytes: int) -> None:
        if size_bytes <= SMALL_BODY_BYTES or size_bytes <= self._counted_bytes:
            return
        if size_bytes > self.most_bytes:
            share = "900 KB" if self.most_bytes <= MAX_BODY_BYTES else "32 MB"
            detail = (
                f"The body is over {self.most_bytes:,} bytes; an `input`, a `payload` or `rows` may take {share} of it"
            )
            raise ProblemError(413, Code.LIMIT_EXCEEDED, detail)
        self._count(size_bytes)
        if self._workspace is not None and self._held[self._workspace] > max(MAX_WORKSPACE_BYTES, size_bytes):
            raise busy(f"This workspace has {MAX_WORKSPACE_BYTES:,} bytes of large bodies in the server")
        if self._held.total() > MAX_HELD_BYTES:
            raise busy(f"The server holds {MAX_HELD_BYTES:,} bytes of large bodies")

    def _count(self, size_bytes: int) -> None:
        self._held[self._workspace] += size_bytes - self._counted_bytes
        self._counted_bytes = size_bytes
        if not self._held[self._workspace]:
            del self._held[self._workspace]


def busy(cause: str) -> ProblemError:
    return ProblemError(503, "BUSY", f"{cause}. The request had no effect: send it again", {"retry-after": "1"})


def _not_json(may_be_yaml: bool) -> ProblemError:
    other = ", or as YAML, with `application/yaml`" if may_be_yaml else ""
    return ProblemError(415, "NOT_JSON", f"Send the body as JSON, with `Content-Type: application/json`{other}")
