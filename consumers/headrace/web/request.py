"""What a route is given: the server's shared parts, the caller and the body."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from headrace.client.connection import Connection
from headrace.model.errors import BadInput, Code
from headrace.model.payloads import MAX_NESTING, check_limits, check_name
from headrace.operations import Operations
from headrace.operations.flow_processes import FlowProcesses
from headrace.store.keys import Keys
from headrace.web.authentication import Authenticator, Caller
from headrace.web.closed import ClosedWorkspaces
from headrace.web.flow_checks import FlowChecks
from headrace.web.history import LagHistory
from headrace.web.problems import may_see_tracebacks
from headrace.web.readers import Readers
from headrace.web.sender import RecordSender
from headrace.web.stopping import Stopping

_Body = TypeVar("_Body", bound=msgspec.Struct)
# Long enough for a leader election, and short enough that callers hear of an outage before they give up.
_SEND_SECONDS = 4.0


class WebServices:
    def __init__(self, connection: Connection, *, loopback: bool) -> None:
        connection.send_seconds = _SEND_SECONDS
        self.connection = connection
        self.operations = Operations(connection)
        self.authenticator = Authenticator(Keys(connection.store.database), may_be_open=loopback)
        self.readers = Readers(connection.store.database, self.authenticator)
        self.closed = ClosedWorkspaces(connection.store.erasures)
        self.sender = RecordSender(connection)
        self.stopping = Stopping()
        self.flow_checks = FlowChecks()
        self.flow_processes = FlowProcesses()
        self.history = LagHistory(lambda: connection.kafka.lag(ages=False))


@dataclass(slots=True)
class ApiRequest:
    services: WebServices
    caller: Caller
    body: bytes
    idempotency_header: bytes | None

    def __post_init__(self) -> None:
        may_see_tracebacks.set(self.caller.workspace is None)

    @property
    def connection(self) -> Connection:
        return self.services.connection

    @property
    def operations(self) -> Operations:
        return self.services.operations

    @property
    def idempotency_key(self) -> str | None:
        if self.idempotency_header is None:
            return None
        return check_name(self.idempotency_header.decode("latin-1"), "the header `Idempotency-Key`")

    def read(self, kind: type[_Body]) -> _Body:
        """Decode the body, or raise BadInput that names the field. No body counts as an empty object."""
        try:
            # The decoder skips over payloads without checking their encoding.
            text = self.body if self.body.isascii() else self.body.decode("utf-8-sig").encode()
            return msgspec.json.decode(text or b"{}", type=kind)
        except UnicodeDecodeError as error:
            raise BadInput(Code.INVALID_JSON, f"the body is not valid UTF-8 (byte {error.start})") from None
        except msgspec.ValidationError as error:
            raise BadInput(Code.INVALID_MESSAGE, str(error)[:300]) from None
        except msgspec.DecodeError as error:
            raise BadInput(Code.INVALID_JSON, f"the body cannot be read: {error}") from None
        except RecursionError:
            raise BadInput(Code.LIMIT_EXCEEDED, f"the body passes the nesting limit of {MAX_NESTING}") from None


def checked(payload: msgspec.Raw, field: str, *, large: bool = False) -> msgspec.Raw:
    """A user's JSON, untouched, once it is known to be within the limits."""
    if len(payload) > MAX_NESTING:
        check_limits(bytes(payload), f"`{field}`", large=large)
    return payload
