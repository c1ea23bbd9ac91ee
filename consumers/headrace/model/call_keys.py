"""How a journal names the calls that a workflow makes."""

from enum import StrEnum
from typing import Self

_CANCEL = "cancel:"


class CallKind(StrEnum):
    STEP = "step"
    CHILD = "child"
    TIMER = "timer"
    LOCK = "lock"
    WAIT = "wait"
    SIGNAL = "signal"
    PHASE = "phase"
    NOW = "now"
    PATCH = "patch"
    HOOK = "hook"

    def named(self, name: str = "") -> str:
        """The series that calls of this kind and name are counted in. No step's name starts with `@`."""
        return name if self is CallKind.STEP else f"@{self} {name}" if name else f"@{self}"


class CallKey(str):
    """One call of one generation, such as `charge#1` or `@child ship#2`: its series, and its number in that.

    It is the stored text, so it hashes and compares at the speed of a string. Only this class knows the syntax.
    """

    __slots__ = ()

    @classmethod
    def of(cls, series: str, number: int) -> Self:
        return cls(f"{series}#{number}")

    @property
    def series(self) -> str:
        return self.rpartition("#")[0] or str(self)

    @property
    def number(self) -> int:
        return int(self.rpartition("#")[2].partition(".")[0])

    @property
    def kind(self) -> str:
        """A CallKind for the calls that users make. The engine's own notes have others."""
        return self.series[1:].partition(" ")[0] if self.startswith("@") else CallKind.STEP.value

    @property
    def name(self) -> str:
        """The step's, child workflow's, lock's or hook's name. Other kinds have none."""
        return self.series.partition(" ")[2] if self.startswith("@") else self.series

    def follow_up(self, what: str | int) -> "CallKey":
        """The key of a later wait that belongs to this call."""
        return CallKey(f"{self}.{what}")

    @property
    def is_follow_up(self) -> bool:
        return "." in self.rpartition("#")[2]

    def cancel(self) -> "CallKey":
        """The key of the letter that cancels this call's child."""
        return CallKey(f"{_CANCEL}{self}")

    @property
    def cancelled(self) -> "CallKey":
        """The call that this key of a cancel is for."""
        return CallKey(self.removeprefix(_CANCEL))


# The letter in which a child reports its end.
REPORT_TO_PARENT = CallKey("parent")
# The facts that hold what a workflow gave to `ctx.set_state`.
STATE = CallKey("@state")
# In place of a workflow's name, in the key of the child that reports a failure.
ON_FAILURE = "@on_failure"
# Before a step's key, in the facts that count its starts which had no outcome.
EXECUTIONS = "@executions "
# Before a checksum of a flow's expressions, in the facts that hold what they gave.
VALUES = "@values "
