"""The parameters and type hints of users' functions."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec

from headrace.model import payloads
from headrace.model.errors import Code, ConfigError
from headrace.sdk.codec import UNHINTED, Codec


def hints_of(owner: Any, required: Container[str] | None = None) -> dict[str, Any]:
    """The hints of a class or any callable.

    One that names what exists only for a type checker is left out, unless it is `required`, as all are by default.
    """
    target = owner if inspect.isclass(owner) else function_behind(owner)
    try:
        return typing.get_type_hints(target, include_extras=True)
    except TypeError:
        if inspect.isroutine(target) and not inspect.isfunction(target):
            return {}
        raise
    except NameError as error:
        if required is None:
            raise _unresolved(target, error) from None
    hints: dict[str, Any] = {}
    for name, annotation in _annotations(target).items():
        alone = types.SimpleNamespace(__annotations__={name: annotation})
        try:
            hints |= typing.get_type_hints(alone, getattr(target, "__globals__", {}), include_extras=True)
        except NameError as error:
            if name in required:
                raise _unresolved(target, error) from None
    return hints


def function_behind(target: Any) -> Any:
    """The function that a decorated function, a partial, a method or a callable object has its hints on."""
    while True:
        target = inspect.unwrap(target)
        if isinstance(target, functools.partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif inspect.isroutine(target) or inspect.isclass(target) or not inspect.isfunction(type(target).__call__):
            return target
        else:
            target = type(target).__call__


def _annotations(function: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(function)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return list(inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters.values())
    return list(inspect.signature(function).parameters.values())


def _unresolved(owner: Any, error: NameError) -> ConfigError:
    return ConfigError(
        f"a type hint of {owner.__qualname__} cannot be resolved ({error}); define the type at module level, and "
        "import it outside TYPE_CHECKING"
    )


class Signature:
    """A function that takes `skip` leading arguments (self, ctx) and then at most one input."""

    def __init__(self, function: Callable[..., Any], skip: int, what: str, usual_input: Any = UNHINTED) -> None:
        parameters = parameters_of(function)
        self._parameter = parameters[skip] if len(parameters) > skip else None
        self._what = what
        name = self._parameter.name if self._parameter else ""
        hints = hints_of(function, (name, "return"))
        self._is_optional = self._parameter is not None and self._parameter.default is not inspect.Parameter.empty
        self.takes_input = self._parameter is not None
        self._input_hint = hints.get(name, usual_input)
        self.input = Codec(self._input_hint, f"the input of {what}").for_storing()
        self.result = Codec(hints.get("return", UNHINTED), f"the result of {what}", Code.INVALID_RESULT).for_storing()

    @functools.cached_property
    def item(self) -> Codec:
        """The codec of one item of its input, which must be a list."""
        hint = self._input_hint
        if typing.get_origin(hint) is typing.Annotated:
            hint = typing.get_args(hint)[0]
        if not self.takes_input or (typing.get_origin(hint) or hint) not in (UNHINTED, Any, list, Sequence):
            raise ConfigError(f"{self._what} has batch=, so it must take a list of inputs, as in `orders: list[Order]`")
        return Codec((*typing.get_args(hint), hint if hint is UNHINTED else Any)[0], f"the input of {self._what}")

    @property
    def takes_none(self) -> bool:
        """Whether its hint or its default says that there may be no input."""
        return self._is_optional or type(None) in typing.get_args(self.input.hint.hint)

    def arguments(self, data: bytes | msgspec.Raw, types: str = "") -> tuple[Any, ...]:
        if self._parameter is None:
            return ()
        if self._is_optional and bytes(data) == payloads.NULL:
            return ()
        return (self.input.decode(data, types),)


def check_arity(function: Callable[..., Any], leading: tuple[str, ...], what: str) -> None:
    parameters = parameters_of(function)
    positional = all(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)
    if not positional or not 0 <= len(parameters) - len(leading) <= 1:
        raise ConfigError(f"{what} must take {', '.join(leading)} and at most one input; group more in a dataclass")
