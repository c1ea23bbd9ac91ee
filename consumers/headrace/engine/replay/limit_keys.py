"""Which division of its limit a step is in."""

from headrace.engine.failures import Runaway, describe, with_traceback
from headrace.engine.replay.recorded import StepCall
from headrace.model.errors import Code
from headrace.model.runs import Failure, failure
from headrace.model.step_limits import digest
from headrace.sdk.groups import key_text
from headrace.sdk.step_limits import Limit


def key_of(call: StepCall, limit: Limit) -> str | Failure:
    """A hash of its key. The function is called as workflow code is, so the watchdog stops one that hangs.

    It is called only for a step that is about to execute, so changing it changes no replay.
    """
    if limit.key is None:
        return ""
    try:
        return digest(key_text(limit.key(*call.arguments, **call.keywords)))
    except (Runaway, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        message = f"The key function of the limit {limit.name} failed: {describe(error).message}"
        return with_traceback(failure(Code.KEY_FAILED, message, type(error).__name__), error)
