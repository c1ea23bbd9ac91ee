"""Entities: long-lived runs whose fields are their state."""

import copy
import inspect
import typing
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import GenericAlias
from typing import Any, ClassVar, NamedTuple, TypeVar, overload

import msgspec

from headrace.model import payloads
from headrace.model.errors import BadInput, Code, ConfigError
from headrace.sdk.codec import Codec, typed
from headrace.sdk.signatures import Signature, check_arity, hints_of
from headrace.sdk.values import shapes

_Method = TypeVar("_Method", bound=Callable[..., Any])
_MARK = "__headrace_handler__"
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Entity:
    """The base class of entities. Declare state as annotated fields, with defaults.

    An optional `async def run(self, ctx)` precedes all mail.
    """


class _HandlerDecorator:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    @overload
    def __call__(self, method: _Method, /) -> _Method: ...
    @overload
    def __call__(self, /, *, name: str | None = None) -> Callable[[_Method], _Method]: ...
    def __call__(self, method: Any = None, /, *, name: str | None = None) -> Any:
        def mark(method: _Method) -> _Method:
            _check_method(method, self._kind)
            setattr(method, _MARK, (self._kind, payloads.check_name(name or method.__name__, "a handler's name")))
            return method

        return mark if method is None else mark(method)


signal = _HandlerDecorator("signal")
update = _HandlerDecorator("update")
query = _HandlerDecorator("query")


def _check_method(method: Callable[..., Any], kind: str) -> None:
    what = f"the {kind} {method.__qualname__}"
    if inspect.iscoroutinefunction(method) == (kind == "query"):
        raise ConfigError(f"{what} must be {'a plain def' if kind == 'query' else 'an async def'}")
    check_arity(method, ("self",) if kind == "query" else ("self", "ctx"), what)


class Handler(NamedTuple):
    method: Callable[..., Any]
    signature: Signature


def handler_of(method: Callable[..., Any], kind: str) -> tuple[str, Signature]:
    """The name and the hints of a method that a caller has given in place of a name."""
    marked, name = getattr(method, _MARK, (None, ""))
    if marked != kind:
        raise TypeError(f"{getattr(method, '__qualname__', method)} is not marked with @headrace.{kind}")
    return name, _signature(method, kind, name)


@lru_cache(maxsize=1024)
def _signature(method: Callable[..., Any], kind: str, name: str) -> Signature:
    return Signature(method, 1 if kind == "query" else 2, f"{kind} {name}")


class EntityShape:
    """An entity class's fields and handlers."""

    def __init__(self, entity_class: type[Entity], name: str) -> None:
        self._class = entity_class
        self._name = name
        self._fields = {
            field: Codec(hint, f"the field {field} of {name}").for_storing()
            for field, hint in hints_of(entity_class).items()
            if not field.startswith("_") and typing.get_origin(hint) is not ClassVar
        }
        self._handlers: dict[tuple[str, str], Handler] = {}
        for _, method in inspect.getmembers(entity_class, lambda member: hasattr(member, _MARK)):
            kind, handler_name = getattr(method, _MARK)
            signature = _signature(method, kind, handler_name)
            self._handlers[kind, handler_name] = Handler(method, signature)
        self.run: Handler | None = None
        if (run := getattr(entity_class, "run", None)) is not None:
            _check_method(run, "method")
            self.run = Handler(run, Signature(run, 2, name))

    @cached_property
    def result(self) -> Codec:
        """`ctx.finish` has no hint, so what it is given may have the classes of the entity's fields."""
        hints = tuple(codec.hint.hint for codec in self._fields.values())
        return Codec(Any, f"the result of {self._name}", Code.INVALID_RESULT, classes_of=GenericAlias(tuple, hints))

    def signature_of(self, kind: str, name: str) -> Signature | None:
        return handler.signature if (handler := self._handlers.get((kind, name))) else None

    @cached_property
    def signal_names(self) -> list[str]:
        return [name for kind, name in self._handlers if kind == "signal"]

    @property
    def has_queries(self) -> bool:
        return any(kind == "query" for kind, _ in self._handlers)

    def handler(self, kind: str, name: str) -> Handler:
        if (handler := self._handlers.get((kind, name))) is None:
            known = ", ".join(each for other, each in self._handlers if other == kind) or "none"
            raise BadInput(Code.UNKNOWN_HANDLER, f"{self._name} has no {kind} named {name}; it has: {known}")
        return handler

    def first_state(self, start_input: bytes) -> bytes:
        """Make a new entity's state. A start's input gives the fields' first values, unless `run` takes it."""
        if start_input == payloads.NULL or (self.run and self.run.signature.takes_input):
            return b"{}"
        return start_input

    def fields(self, state: bytes) -> dict[str, Any]:
        """The stored fields. Those that this version does not know are plain JSON."""
        stored, kinds = self._parts(state)
        return {
            field: self._fields[field].read(raw, kinds.get(field)) if field in self._fields else payloads.decode(raw)
            for field, raw in stored.items()
        }

    def load(self, state: bytes) -> Entity:
        stored, kinds = self._parts(state)
        entity = self._class.__new__(self._class)
        for field, codec in self._fields.items():
            if field in stored:
                setattr(entity, field, codec.read(stored[field], kinds.get(field)))
            elif hasattr(self._class, field):
                setattr(entity, field, copy.deepcopy(getattr(self._class, field)))
        return entity

    def save(self, entity: Entity, previous: bytes) -> bytes:
        """Encode an entity's fields as JSON. Fields of `previous` that this version does not know are kept."""
        stored, old_kinds = self._parts(previous)
        state = {field: raw for field, raw in stored.items() if field not in self._fields}
        kinds = {field: old_kinds.get(field) for field in state}
        for field, value in vars(entity).items():
            if field in self._fields:
                part, kinds[field] = self._fields[field].write(value)
                state[field] = msgspec.Raw(part)
            elif not field.startswith("_"):
                raise BadInput(
                    Code.INVALID_RESULT, f"{field} would not be saved: declare it as a field of {self._name}"
                )
        data, what = msgspec.json.encode(state), f"the state of {self._name}"
        payloads.check_limits(data, what, envelope=1)
        return typed(data, shapes.of_object(kinds), what)

    def _parts(self, state: bytes) -> tuple[dict[str, msgspec.Raw], dict[str, shapes.Shape]]:
        try:
            stored = _fields_of.decode(state)
        except msgspec.DecodeError:
            raise BadInput(Code.INVALID_INPUT, f"the input of {self._name} must be an object of its fields") from None
        types = payloads.types_of(state)
        return stored, shapes.by_key(shapes.unpack(types), list(stored)) if types else {}
