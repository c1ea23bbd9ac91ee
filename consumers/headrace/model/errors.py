"""Every exception that users meet, and the stable codes that runs and dead letters carry."""

from enum import StrEnum

from headrace.model.durations import Duration, to_seconds


class Code(StrEnum):
    """Why a message, step or run failed. `docs/errors.md` gives the remedy for each."""

    INVALID_JSON = "INVALID_JSON"
    INVALID_MESSAGE = "INVALID_MESSAGE"
    INVALID_HEADER = "INVALID_HEADER"
    UNSUPPORTED_VERSION = "UNSUPPORTED_VERSION"
    LIMIT_EXCEEDED = "LIMIT_EXCEEDED"
    INVALID_INPUT = "INVALID_INPUT"
    INVALID_RESULT = "INVALID_RESULT"
    STEP_FAILED = "STEP_FAILED"
    STEP_TIMEOUT = "STEP_TIMEOUT"
    WORKFLOW_ERROR = "WORKFLOW_ERROR"
    UNKNOWN_WORKFLOW = "UNKNOWN_WORKFLOW"
    MAX_DELIVERIES_EXCEEDED = "MAX_DELIVERIES_EXCEEDED"
    STORE_REFUSED = "STORE_REFUSED"
    THROTTLE_LIMIT_REACHED = "THROTTLE_LIMIT_REACHED"
    WORKFLOW_DISABLED = "WORKFLOW_DISABLED"
    ALREADY_EXECUTING = "ALREADY_EXECUTING"
    LOCK_DEADLOCK = "LOCK_DEADLOCK"
    LOCK_OVERDUE = "LOCK_OVERDUE"
    SUPERSEDED = "SUPERSEDED"
    CANCELLED = "CANCELLED"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    REJECTED = "REJECTED"
    UNKNOWN_HANDLER = "UNKNOWN_HANDLER"
    RUN_FINISHED = "RUN_FINISHED"
    RUN_NOT_FOUND = "RUN_NOT_FOUND"
    QUERY_FAILED = "QUERY_FAILED"
    TRIGGER_FAILED = "TRIGGER_FAILED"
    HISTORY_LOST = "HISTORY_LOST"
    LOOP_DETECTED = "LOOP_DETECTED"
    KEY_MISSING = "KEY_MISSING"
    WORKSPACE_CLOSED = "WORKSPACE_CLOSED"
    VALUE_MISSING = "VALUE_MISSING"
    KEY_FAILED = "KEY_FAILED"
    MERGED = "MERGED"
    INVALID_FLOW = "INVALID_FLOW"
    EXPRESSION_FAILED = "EXPRESSION_FAILED"
    FLOW_STOPPED = "FLOW_STOPPED"


class HeadraceError(Exception):
    """The base of Headrace's errors."""


class CodedError(HeadraceError):
    """An error with a stable `code` beside its `message`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class BadInput(CodedError, ValueError):
    """A message, payload or name that can never be accepted."""


class ConfigError(HeadraceError, ValueError):
    """A setting, app or deployment that must be changed before Headrace can work."""


class Unavailable(HeadraceError):
    """Kafka or MongoDB did not answer in time. A write may or may not have happened."""


class SendDenied(ConfigError, Unavailable):
    """Kafka refuses a send until a right or setting is changed. Callers that catch Unavailable get it too."""


class Refused(HeadraceError):
    """An operation does not apply to the run or lock as it is now."""


class HookNotFound(Refused):
    """No open hook has the token."""


class RunFailed(CodedError):
    """A run, or the handler that was asked, ended without a result."""


class StepFailed(CodedError):
    """A step used up its attempts. `type` names the exception that it raised."""

    def __init__(self, code: str, message: str, type: str = "") -> None:
        super().__init__(code, message)
        self.type = type


class Rejected(CodedError):
    """Raised by an update handler to refuse it, and again in its caller."""

    def __init__(self, message: str = "", code: str = Code.REJECTED) -> None:
        super().__init__(code, message)
        self.args = (message, code)

    def __str__(self) -> str:
        return self.message


class Fatal(HeadraceError):
    """Raised by a step to fail without further attempts."""


class RetryAfter(HeadraceError):
    """Raised by a step to name the delay before its next attempt."""

    def __init__(self, seconds: Duration) -> None:
        self.seconds = to_seconds(seconds)
        super().__init__(f"asked to retry after {self.seconds:g} s")


class Suspend(HeadraceError):
    """Raised by a step once `current_step().stopping` is true, to go on in another replica with no attempt spent."""


class Cancelled(BaseException):
    """Raised where a workflow waits when its run is cancelled. `finally` blocks may still run steps."""

    def __init__(self, message: str = "The run was cancelled", code: str = Code.CANCELLED) -> None:
        super().__init__(message)
        self.code = str(code)
        self.message = message
