"""What a step says about how often, and how many at once, it may execute."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from headrace.model.durations import Duration, parse_rate, to_ms
from headrace.model.errors import BadInput, ConfigError
from headrace.model.payloads import check_name
from headrace.model.step_limits import Declared, Per, check_concurrency


@dataclass(frozen=True)
class Limit:
    """A bound, across the fleet, on the attempts of all the steps that name it.

    `rate` bounds their starts in any one period, and `concurrency` how many execute at once. With `per="workspace"`,
    or a `key` function of the step's arguments, each workspace or key has that much. A `RetryAfter` from one step
    pauses its division, for at most `max_pause`.
    """

    name: str
    _: KW_ONLY
    rate: str | None = None
    concurrency: int | None = None
    per: Per = "fleet"
    key: Callable[..., object] | None = None
    max_pause: Duration = 60

    def __post_init__(self) -> None:
        try:
            check_name(self.name, "a Limit's name")
        except BadInput as error:
            raise ConfigError(error.message) from None
        try:
            if self.rate is None and self.concurrency is None:
                raise ValueError('give it a rate, such as rate="10/s", or a concurrency, or both')
            if self.concurrency is not None:
                check_concurrency(self.concurrency)
            if self.per not in ("fleet", "workspace"):
                raise ValueError('per must be "fleet" or "workspace"; key= divides it in other ways')
            if self.key is not None and (not callable(self.key) or inspect.iscoroutinefunction(self.key)):
                raise ValueError("key must be a plain function of the step's arguments, such as lambda order: order.id")
            self._options()
        except ValueError as error:
            raise ConfigError(f"Limit {self.name}: {error}") from None

    def _options(self) -> dict[str, object]:
        """What two limits of one name must agree on. Key functions may differ, since their steps' arguments do."""
        rate = None if self.rate is None else parse_rate(self.rate)
        return {
            "rate": rate and str(rate),
            "concurrency": self.concurrency,
            "per": self.per,
            "key": self.key and "a function",
            "max_pause": to_ms(self.max_pause) / 1000,
        }


def declared(limit: Limit, steps: Iterable[str] = ()) -> Declared:
    rate = None if limit.rate is None else parse_rate(limit.rate)
    return Declared(str(rate) if rate else None, limit.concurrency, limit.per, bool(limit.key), tuple(sorted({*steps})))


def check_agreement(limits: Iterable[tuple[str, Limit]]) -> None:
    """Each limit comes with the name of a step that has it."""
    seen: dict[str, tuple[str, Limit]] = {}
    for step, limit in limits:
        first_step, first = seen.setdefault(limit.name, (step, limit))
        if first is limit:
            continue
        for (option, one), other in zip(first._options().items(), limit._options().values(), strict=True):
            if one != other:
                raise ConfigError(
                    f"Two Limits are named {limit.name}, but {option} is {one} for the step {first_step} and {other} "
                    f"for the step {step}; share one Limit, or give them different names"
                )


def check_key_fits(limit: Limit, function: Callable[..., object], step: str) -> None:
    """Refuse a key function that cannot take what every call of the step must give."""
    if limit.key is None:
        return
    try:
        key, parameters = inspect.signature(limit.key), inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    required = [each for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
    names = [each.name for each in required if each.name not in ("self", "cls")]
    # A decorator may supply some of the arguments.
    if hasattr(function, "__wrapped__"):
        return
    try:
        key.bind_partial(*names)
    except TypeError:
        raise ConfigError(
            f"Limit {limit.name}: key is given all the arguments of the step {step}, so it must take "
            f"({', '.join(names)}); end it with *_ to pass over some"
        ) from None
