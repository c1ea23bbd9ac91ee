"""The app: the workflows, entities and steps that one fleet serves."""

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar, overload

from headrace.model.durations import Duration, parse_rate, to_ms
from headrace.model.errors import ConfigError
from headrace.model.payloads import check_name
from headrace.sdk.codec import Codec
from headrace.sdk.entities import Entity, EntityShape
from headrace.sdk.groups import Batch, Debounce
from headrace.sdk.hooks import Hook, hook_of
from headrace.sdk.locks import Lock
from headrace.sdk.schedules import Schedule
from headrace.sdk.signatures import Signature, check_arity
from headrace.sdk.step_limits import Limit, check_agreement, check_key_fits
from headrace.sdk.steps import Retry, StepDefinition
from headrace.sdk.triggers import Trigger

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Workflow = TypeVar("_Workflow", bound=Callable[..., Coroutine[Any, Any, Any]])
_EntityClass = TypeVar("_EntityClass", bound=type[Entity])
_Option = TypeVar("_Option")
_Hook = TypeVar("_Hook", bound=Callable[..., Iterator[Any]])
_DEFINITION = "__headrace__"
# The steps that cannot be given an attribute, such as bound methods.
_UNMARKED: dict[object, StepDefinition] = {}
OnFailure = Callable[..., Coroutine[Any, Any, Any]] | str | None
TagsFunction = Callable[[Any], Mapping[str, str]]


@dataclass(eq=False)
class WorkflowDefinition:
    """One version of a workflow or an entity."""

    code: Any
    name: str
    version: int
    slow: bool = False
    rate: str | None = None
    deadline_ms: int | None = None
    lock: Lock | None = None
    triggers: tuple[Trigger, ...] = ()
    schedules: tuple[Schedule, ...] = ()
    is_entity: bool = False
    on_failure: OnFailure = None
    tags: TagsFunction | None = None
    debounce: Debounce | None = None
    batch: Batch | None = None
    offered: bool = False

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.code, 1, f"workflow {self.name}")

    @property
    def codecs(self) -> tuple[Codec | None, Codec]:
        """Those of its input and its result. An entity's input may be its first state, which has no one hint."""
        return (None, self.shape.result) if self.is_entity else (self.signature.input, self.signature.result)

    @cached_property
    def item(self) -> Codec:
        """That of one start's input, which for a batch is an item of its run's."""
        return self.signature.item if self.batch else self.signature.input

    @property
    def start_codec(self) -> Codec | None:
        return None if self.is_entity else self.item

    @cached_property
    def shape(self) -> EntityShape:
        return EntityShape(self.code, self.name)


def definition_of(target: object) -> StepDefinition | WorkflowDefinition | None:
    """What a decorator recorded on a function or class."""
    definition: StepDefinition | WorkflowDefinition | None = getattr(target, _DEFINITION, None)
    return _UNMARKED.get(_identity(target), definition) if _UNMARKED else definition


def _identity(target: object) -> object:
    """A method is a new object at every access, and other callables may not be hashable."""
    return target if inspect.isroutine(target) else id(target)


def step_of(target: Any) -> StepDefinition:
    """The step that calls this, with the name, retries and timeout that it was declared with, if it was."""
    definition = definition_of(target)
    if type(definition) is StepDefinition and definition.target is target:
        return definition
    # Others may be new at every call, or hold a run's values.
    lasts = inspect.isfunction(target) and "<" not in target.__qualname__
    return (_made_step if lasts else _made_step.__wrapped__)(target, definition)


@lru_cache(maxsize=1024)
def _made_step(target: Any, definition: StepDefinition | WorkflowDefinition | None) -> StepDefinition:
    definition = definition or (definition_of(target.func) if isinstance(target, partial) else None)
    if isinstance(definition, WorkflowDefinition):
        raise TypeError(f"{definition.name} is a workflow, not a step: call it as ctx.child(workflow, input)")
    if definition is not None:
        return definition.calling(target)
    if not callable(target):
        if inspect.iscoroutine(target):
            target.close()
        name = getattr(target, "__name__", f"a {type(target).__name__}")
        raise TypeError(f"{name} is not a step: give the function and its arguments, as in ctx.step(function, *args)")
    return StepDefinition(target, _name(None, target), Retry(), None)


def workflow_name(target: object) -> str:
    if isinstance(target, str):
        return check_name(target, "the workflow's name")
    definition = definition_of(target)
    if not isinstance(definition, WorkflowDefinition):
        name = getattr(target, "__name__", type(target).__name__)
        raise TypeError(f"{name} is not a workflow: give a name, or decorate it with @app.workflow or @app.entity")
    return definition.name


class App:
    """A set of workflows, entities and steps, declared with its decorators.

    `lifespan` is a context manager, plain or async, or a function that makes one. Each process enters it once.
    `on_failure` is a workflow, or its name, to start with a `FailedRun` whenever a run fails.
    """

    def __init__(self, *, lifespan: Any = None, on_failure: OnFailure = None) -> None:
        self.lifespan = lifespan
        self.on_failure = on_failure
        self._steps: list[StepDefinition] = []
        self._offered_steps: list[StepDefinition] = []
        self._workflows: dict[str, dict[int, WorkflowDefinition]] = {}
        self._hooks: list[Hook] = []
        self._included: list[App] = []

    def include(self, other: "App") -> None:
        """Serve another app's workflows, entities and steps too. It keeps its own lifespan and `on_failure`."""
        if not isinstance(other, App):
            raise ConfigError(f"app.include takes a headrace.App, not a {type(other).__name__}")
        self._included.append(other)
        try:
            self._all_workflows()
            check_agreement(self._limits())
        except ConfigError:
            self._included.pop()
            raise

    def around_step(self, generator: _Hook, /) -> _Hook:
        """Run a generator that yields once around every attempt of every step. It may take the step as its argument."""
        self._hooks.append(hook_of(generator))
        return generator

    def _with_included(self) -> dict["App", tuple["App", ...]]:
        """Itself and all that it includes, each with the apps around it, the nearest first."""
        apps: dict[App, tuple[App, ...]] = {}
        pending: list[tuple[App, tuple[App, ...]]] = [(self, ())]
        for app, outer in pending:
            if app not in apps:
                apps[app] = outer
                pending += [(each, (app, *outer)) for each in app._included]
        return apps

    def _limits(self) -> list[tuple[str, Limit]]:
        return [(step.name, step.limit) for app in self._with_included() for step in app._steps if step.limit]

    def _all_workflows(self) -> dict[str, dict[int, WorkflowDefinition]]:
        merged: dict[str, dict[int, WorkflowDefinition]] = {}
        for app in self._with_included():
            for name, versions in app._workflows.items():
                for version, each in versions.items():
                    if (first := merged.setdefault(name, {}).setdefault(version, each)) is not each:
                        raise ConfigError(
                            f"{name} version {version} is defined in {first.code.__module__} and in "
                            f"{each.code.__module__}; give one another name= or version="
                        )
        return merged

    @overload
    def step(self, function: _Function, /) -> _Function: ...
    @overload
    def step(
        self,
        /,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        limit: Limit | None = None,
        offer: bool = False,
    ) -> Callable[[_Function], _Function]: ...
    def step(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        heartbeat_timeout: Duration | None = None,
        limit: Limit | None = None,
        offer: bool = False,
    ) -> Any:
        """Give any callable a name, retries and a timeout as a step. It stays what it was.

        An attempt fails if it goes for `heartbeat_timeout` with no heartbeat, chunk or checkpoint.
        Each attempt waits for its turn in `limit`.
        """

        def register(function: _Function) -> _Function:
            step_name = _name(name, function)
            if not callable(function):
                raise ConfigError(f"app.step takes a callable, not a {type(function).__name__}")
            if limit is not None:
                if not isinstance(limit, Limit):
                    raise ConfigError(f'the step {step_name}: limit= takes a headrace.Limit("name", rate="10/s")')
                check_key_fits(limit, function, step_name)
                check_agreement([*self._limits(), (step_name, limit)])
            definition = StepDefinition(function, step_name, retry or Retry(), timeout, self, heartbeat_timeout, limit)
            self._steps.append(definition)
            if offer:
                self._offered_steps.append(definition)
            try:
                setattr(function, _DEFINITION, definition)
            except (AttributeError, TypeError, ValueError):
                _UNMARKED[_identity(function)] = definition
            return function

        return register if function is None else register(function)

    @overload
    def workflow(self, function: _Workflow, /) -> _Workflow: ...
    @overload
    def workflow(
        self,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        lock: Lock | None = None,
        rate: str | None = None,
        slow: bool = False,
        deadline: Duration | None = None,
        trigger: Trigger | Sequence[Trigger] | None = None,
        schedule: Schedule | Sequence[Schedule] | None = None,
        on_failure: OnFailure = None,
        tags: TagsFunction | None = None,
        debounce: Debounce | None = None,
        batch: Batch | None = None,
        offer: bool = False,
    ) -> Callable[[_Workflow], _Workflow]: ...
    def workflow(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        lock: Lock | None = None,
        rate: str | None = None,
        slow: bool = False,
        deadline: Duration | None = None,
        trigger: Trigger | Sequence[Trigger] | None = None,
        schedule: Schedule | Sequence[Schedule] | None = None,
        on_failure: OnFailure = None,
        tags: TagsFunction | None = None,
        debounce: Debounce | None = None,
        batch: Batch | None = None,
        offer: bool = False,
    ) -> Any:
        """Make an `async def` that takes `ctx`, and at most one input, a workflow.

        `tags` is given each run's input when the run begins, and returns tags for it.
        With `batch`, the input is a list. With `offer`, any workspace's flows may start it.
        """

        def register(function: _Workflow) -> _Workflow:
            what = f"the workflow {function.__name__}"
            if not inspect.iscoroutinefunction(function):
                raise ConfigError(f"{what} must be an async def")
            check_arity(function, ("ctx",), what)
            if tags is not None and (not callable(tags) or inspect.iscoroutinefunction(tags)):
                raise ConfigError(f"{what}: tags= takes a plain function of the input, such as lambda order: {{...}}")
            for option, given, kind in (("debounce", debounce, Debounce), ("batch", batch, Batch)):
                if given is not None and not isinstance(given, kind):
                    raise ConfigError(f"{what}: {option}= takes a headrace.{kind.__name__}(...)")
            definition = self._add(function, name, version, slow, rate, deadline)
            definition.lock, definition.triggers, definition.schedules = lock, _several(trigger), _several(schedule)
            definition.on_failure, definition.tags = on_failure, tags
            definition.debounce, definition.batch, definition.offered = debounce, batch, offer
            return function

        return register if function is None else register(function)

    @overload
    def entity(self, entity_class: _EntityClass, /) -> _EntityClass: ...
    @overload
    def entity(
        self,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        rate: str | None = None,
        slow: bool = False,
        deadline: Duration | None = None,
        on_failure: OnFailure = None,
    ) -> Callable[[_EntityClass], _EntityClass]: ...
    def entity(
        self,
        entity_class: Any = None,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        rate: str | None = None,
        slow: bool = False,
        deadline: Duration | None = None,
        on_failure: OnFailure = None,
    ) -> Any:
        """Serve a subclass of Entity."""

        def register(entity_class: _EntityClass) -> _EntityClass:
            if not (inspect.isclass(entity_class) and issubclass(entity_class, Entity)):
                raise ConfigError("@app.entity takes a subclass of headrace.Entity")
            definition = self._add(entity_class, name, version, slow, rate, deadline)
            definition.is_entity, definition.on_failure = True, on_failure
            return entity_class

        return register if entity_class is None else register(entity_class)

    def _add(
        self, code: Any, name: str | None, version: int, slow: bool, rate: str | None, deadline: Duration | None
    ) -> WorkflowDefinition:
        name = _name(name, code)
        if type(version) is not int or not 0 <= version < 2**31:
            raise ConfigError(f"the version of {name} must be a whole number")
        try:
            if rate is not None:
                parse_rate(rate)
            deadline_ms = None if deadline is None else to_ms(deadline)
        except ValueError as error:
            raise ConfigError(f"workflow {name}: {error}") from None
        versions = self._workflows.setdefault(name, {})
        if version in versions:
            raise ConfigError(f"{name} version {version} is defined twice; give one another name= or version=")
        versions[version] = WorkflowDefinition(code, name, version, slow, rate, deadline_ms)
        setattr(code, _DEFINITION, versions[version])
        return versions[version]


def _name(given: str | None, code: Any) -> str:
    if isinstance(code, str):
        raise ConfigError(f"give the name as a keyword: name={code!r}")
    name = check_name(_own_name(code) if given is None else given, "a step's or workflow's name")
    if name[0] in "@#":
        raise ConfigError(f"the name {name!r} must not start with @ or #")
    return name


def _own_name(code: Any) -> str:
    while isinstance(code, partial) and not hasattr(code, "__name__"):
        code = code.func
    return str(getattr(code, "__name__", type(code).__name__))


def _several(option: _Option | Sequence[_Option] | None) -> tuple[_Option, ...]:
    if option is None:
        return ()
    return tuple(option) if isinstance(option, Sequence) else (option,)
