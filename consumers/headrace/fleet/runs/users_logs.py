"""What workflows and steps log: it gets its run's ids, and a replay does not repeat it."""

import logging
from functools import cache
from typing import Any

from headrace.engine.replay.generation import running_workflow
from headrace.fleet.runs.attempts import StepAttempt
from headrace.sdk.steps import running_step


@cache
def follow_users_logs() -> None:
    """Filter every logger's records. Those made outside workflows and steps pass untouched.

    `logging` has no filter for all loggers, and a handler's would come too late for tools that hook the logger.
    """
    usual = logging.Logger.filter

    def with_ids(logger: logging.Logger, record: logging.LogRecord) -> Any:
        ids: dict[str, object] = {}
        if isinstance(step := running_step.get(), StepAttempt):
            ids = step.log_fields()
        elif (generation := running_workflow.get()) is not None:
            # Headrace's own warnings are given only once in any case.
            if generation.repeats_itself and logger.name != "headrace":
                return False
            head = generation.summary.head
            ids = {"workspace": head.workspace, "run": head.run_id, "workflow": head.workflow}
        for name, value in ids.items():
            vars(record).setdefault(name, value)
        return usual(logger, record)

    logging.Logger.filter = with_ids  # type: ignore[assignment, method-assign]
