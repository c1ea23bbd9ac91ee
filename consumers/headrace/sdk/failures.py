"""What a workflow named by `on_failure=` is given."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from headrace.model.runs import Failure

Input = TypeVar("Input")


@dataclass(frozen=True)
class FailedRun(Generic[Input]):
    """A run that has failed. With the hint `FailedRun[Order]`, its `input` is an `Order` and not plain JSON."""

    run_id: str
    workflow: str
    input: Input
    # Its `code`, `message` and `type`.
    error: Failure
