"""What a workflow says about bursts of starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.model.durations import Duration, to_seconds
from headrace.model.errors import ConfigError
from headrace.sdk.triggers import _check_function

MAX_SIZE = 1000
# A start's id must outlive its wait.
_LONGEST_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Debounce:
    """Starts with one key in one workspace become one run, with the latest input.

    It starts once none has come for `period`, or `max_wait` after the first. `key` is a function of the input; with
    None, all of a workspace's starts share one key.
    """

    key: Callable[[Any], object] | None
    period: Duration = 5
    max_wait: Duration = 60

    def __post_init__(self) -> None:
        _check_key("Debounce", self.key)
        period, max_wait = _seconds("Debounce", "period", self.period), _seconds("Debounce", "max_wait", self.max_wait)
        if period > max_wait:
            raise ConfigError(
                f"Debounce: period is {period:g} s, so max_wait must be at least that, not {max_wait:g} s"
            )


@dataclass(frozen=True)
class Batch:
    """Starts with one key in one workspace become one run, which is given a list of their inputs.

    It starts once there are `max_size`, or `max_wait` after the first. `key` is a function of one input.
    """

    key: Callable[[Any], object] | None = None
    max_size: int = 100
    max_wait: Duration = 5

    def __post_init__(self) -> None:
        _check_key("Batch", self.key)
        _seconds("Batch", "max_wait", self.max_wait)
        if type(self.max_size) is not int or not 1 <= self.max_size <= MAX_SIZE:
            raise ConfigError(f"Batch: max_size must be a whole number from 1 to {MAX_SIZE:,}")


def key_text(key: object) -> str:
    """None is refused, since it is most often a missing field, and would put unrelated starts together."""
    if isinstance(key, tuple):
        return repr(list(map(key_text, key)))
    if isinstance(key, float) or not (isinstance(key, int) or type(key).__str__ is not object.__str__):
        kind = "None" if key is None else f"a {type(key).__name__}"
        raise TypeError(f"it gave {kind}; a key is text, a whole number, an id or a tuple of those")
    return str(key).encode(errors="backslashreplace").decode()


def _check_key(owner: str, key: object) -> None:
    if key is not None:
        _check_function(key, f"{owner}: key, such as lambda edit: edit.id,")


def _seconds(owner: str, name: str, duration: Duration) -> float:
    try:
        seconds = to_seconds(duration)
    except ValueError as error:
        raise ConfigError(f"{owner}: {name}: {error}") from None
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ConfigError(f"{owner}: {name} must be above zero, and at most 7 days")
    return seconds
