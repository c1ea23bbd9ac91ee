"""The one interpreter of flows. All that acts or waits is its host's: the engine, or a trial with no effects."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, Protocol

from headrace.flows import limits
from headrace.flows.definition import Block, Flow, Step
from headrace.flows.expressions import ExpressionError, Scope, look_up
from headrace.flows.fields import fit_input
from headrace.flows.places import Path, place_of
from headrace.flows.templates import Template
from headrace.flows.values import as_moment, as_seconds, as_text, kind_of, size_of
from headrace.model.errors import BadInput, Cancelled, Code, CodedError, RunFailed
from headrace.model.runs import Failure
from headrace.sdk.locks import Lock

Work = Coroutine[Any, Any, Any]
# What a flow that has used up its limits may still spend on `on_failure`.
_LAST_STEPS, _LAST_BYTES = 200, 1_000_000
# These take their `retry` and `timeout` to the engine's step.
_ACTIONS = ("call", "http", "get_row", "find_rows", "create_row", "update_row", "upsert_row", "delete_row")


class Host(Protocol):
    """Its methods raise CodedError for a failure that the flow may handle."""

    async def evaluate(self, texts: Sequence[str], scope: Scope, path: Path) -> list[Any]:
        """The values of CEL expressions. Raises ExpressionError."""

    async def begin(self, step: Step, spent_bytes: int) -> bool:
        """Count a step that is about to be taken, given the size of the run's values so far.

        False if the run and its relatives have taken too many.
        """

    async def act(self, step: Step, arguments: dict[str, Any]) -> Any:
        """Take a `call`, `http` or row step."""

    async def sub_process(self, step: Step, input: Any) -> Any: ...

    async def form(self, step: Step, arguments: dict[str, Any], notify: Callable[[str], Work]) -> Any:
        """Open a form, call `notify` with its address, and give the answers."""

    async def sleep(self, until: float | datetime) -> None:
        """For that many seconds, or until that time."""

    async def all(self, branches: Sequence[Work]) -> list[Any]:
        """If one fails, the others are cancelled."""

    async def within(self, seconds: float, work: Work) -> tuple[bool, Any]:
        """Whether it ended in time, and its value."""

    def locked(self, key: str, lock: Lock) -> AbstractAsyncContextManager[None]: ...

    def tag(self, tags: dict[str, str]) -> None: ...


class Visit:
    """One time that a run came to a step. Its status is running, completed, skipped, failed or cancelled."""

    __slots__ = ("arguments", "error", "rounds", "status", "step", "value")

    def __init__(self, step: Step, rounds: tuple[int, ...]) -> None:
        self.step = step
        # The index of each loop around it.
        self.rounds = rounds
        self.status = "running"
        self.arguments: Any = None
        self.value: Any = None
        self.error: Failure | None = None


class _Stop(BaseException):
    def __init__(self, result: Any) -> None:
        self.result = result


class Final(RunFailed):
    """No `retry` or `continue_on_error` applies to it."""


class FlowRun:
    """`run` has the run's id, workspace and start. With `visits`, it notes there the path that it takes."""

    def __init__(self, flow: Flow, host: Host, run: dict[str, Any], visits: list[Visit] | None = None) -> None:
        self._flow = flow
        self._host = host
        self._run = run
        self._visits = visits
        self._steps_left = limits.STEPS_A_RUN
        self._bytes_left = limits.VALUE_BYTES_A_RUN
        # The innermost step of the latest failure.
        self._failed: tuple[BaseException, Step] | None = None

    async def __call__(self, input: Any) -> Any:
        flow = self._flow
        if flow.is_batch:
            # A parent gives its sub-process one input.
            input = [fit_input(flow.fields, each) for each in (input if isinstance(input, list) else [input])]
        else:
            input = fit_input(flow.fields, input)
        scope = {"input": input, "steps": dict(flow.ids), "errors": dict(flow.ids), "run": self._run, "": ()}
        if flow.tags is not None:
            self._host.tag(
                {name: as_text(each) for name, each in (await self._fill(flow.tags, scope)).items() if each is not None}
            )
        if flow.lock is None:
            return await self._guarded(scope)
        key = await self._fill(flow.lock_key, scope)
        if key is None and flow.lock_key.expressions:
            raise _erred(("lock", "key"), "it gave null")
        async with self._host.locked(f"flow {flow.name}" if key is None else f"key {as_text(key)}", flow.lock):
            return await self._guarded(scope)

    async def _guarded(self, scope: dict[str, Any]) -> Any:
        try:
            await self._block(self._flow.steps, scope)
            return await self._fill(self._flow.result, scope)
        except _Stop as stop:
            return stop.result
        except (CodedError, Cancelled) as error:
            if not self._flow.on_failure.steps or (
                isinstance(error, Cancelled) and error.code != Code.DEADLINE_EXCEEDED
            ):
                raise
            failure = error
        step = self._failed[1].label if self._failed and self._failed[0] is failure else None
        self._steps_left, self._bytes_left = max(self._steps_left, _LAST_STEPS), max(self._bytes_left, _LAST_BYTES)
        try:
            await self._block(self._flow.on_failure, scope | {"error": _as_value(failure) | {"step": step}})
        except _Stop as stop:
            return stop.result
        except CodedError as second:
            raise RunFailed(
                failure.code, f"{failure.message}; then on_failure failed too: {second.message}"
            ) from second
        raise failure

    async def _block(self, block: Block, scope: dict[str, Any]) -> Any:
        value = None
        for step in block.steps:
            value = await self._step(step, scope)
        return value

    async def _step(self, step: Step, scope: dict[str, Any]) -> Any:
        visit, failure = Visit(step, scope[""]), None
        if self._visits is not None:
            self._visits.append(visit)
        try:
            self._steps_left -= 1
            if self._steps_left < 0 or not (
                await self._host.begin(step, limits.VALUE_BYTES_A_RUN - self._bytes_left) or "error" in scope
            ):
                raise _over(step.path, f"a run may take {limits.STEPS_A_RUN:,} steps, with those of its sub-processes")
            if step.condition is not None and not await self._holds(step.condition, scope):
                visit.status = "skipped"
            else:
                visit.value, visit.status = await self._with_retries(step, scope, visit), "completed"
        except CodedError as error:
            visit.status, visit.error = "failed", Failure(error.code, error.message)
            if self._failed is None or self._failed[0] is not error:
                self._failed = error, step
            if isinstance(error, Final) or not step.continues:
                raise
            failure = _as_value(error)
        except _Stop:
            visit.status = "completed"
            raise
        except Cancelled:
            visit.status = "cancelled"
            raise
        if step.id is not None:
            scope["steps"][step.id], scope["errors"][step.id] = visit.value, failure
        return visit.value

    async def _with_retries(self, step: Step, scope: dict[str, Any], visit: Visit) -> Any:
        arguments = visit.arguments = await self._fill(step.arguments, scope)
        if step.kind in _ACTIONS:
            return self._counted(await self._host.act(step, arguments), step.path)
        for attempt in range(1, step.retry.max_attempts) if step.retry else ():
            try:
                return await self._in_time(step, arguments, scope)
            except CodedError as error:
                if isinstance(error, Final):
                    raise
            assert step.retry is not None
            await self._host.sleep(step.retry.seconds_after(attempt, 0.5))
        return await self._in_time(step, arguments, scope)

    async def _in_time(self, step: Step, arguments: Any, scope: dict[str, Any]) -> Any:
        if step.timeout_seconds is None:
            return await self._take(step, arguments, scope)
        in_time, value = await self._host.within(step.timeout_seconds, self._take(step, arguments, scope))
        if not in_time:
            raise RunFailed(Code.STEP_TIMEOUT, f"{step.label} did not end within {step.timeout_seconds:g} s")
        return value

    async def _take(self, step: Step, arguments: Any, scope: dict[str, Any]) -> Any:
        host = self._host
        match step.kind:
            case "set":
                return arguments
            case "switch":
                for case in step.blocks:
                    if case.when is None or await self._holds(case.when, scope):
                        return await self._block(case, scope)
                return None
            case "parallel":
                values = await host.all([self._block(branch, scope) for branch in step.blocks])
                return {branch.name: value for branch, value in zip(step.blocks, values, strict=True)}
            case "for_each":
                return await self._for_each(step, arguments["items"], scope)
            case "while":
                return await self._while(step, scope)
            case "sleep":
                try:
                    until = as_moment(arguments["until"]) if isinstance(step.options, dict) else as_seconds(arguments)
                except ValueError as error:
                    raise _erred((*step.path, "sleep"), str(error)) from None
                return await host.sleep(until)
            case "form":

                async def notify(url: str) -> None:
                    for block in step.blocks:
                        await self._block(block, _inner(scope) | {"form": {"url": url}})

                return self._counted(await host.form(step, arguments, notify), step.path)
            case "flow":
                return self._counted(await host.sub_process(step, arguments.get("input")), step.path)
        if "error" in (arguments or ()):
            raise Final(Code.FLOW_STOPPED, as_text(arguments["error"]))
        raise _Stop(arguments.get("result") if arguments else None)

    async def _for_each(self, step: Step, items: Any, scope: dict[str, Any]) -> list[Any]:
        if not isinstance(items, list):
            raise _erred((*step.path, "for_each", "items"), f"it gave {kind_of(items)}, not a list")
        if len(items) > limits.ROUNDS:
            raise _over(step.path, f"a loop may have {limits.ROUNDS:,} rounds, and there are {len(items):,} items")
        values: list[Any] = [None] * len(items)

        async def take(rounds: Iterator[tuple[int, Any]]) -> None:
            for index, item in rounds:
                values[index] = await self._block(step.blocks[0], _round(scope, index) | {"item": item})

        rounds, width = enumerate(items), min(step.options.get("concurrency", 1), len(items))
        work: Awaitable[Any] = take(rounds) if width <= 1 else self._host.all([take(rounds) for _ in range(width)])
        await work
        return values

    async def _while(self, step: Step, scope: dict[str, Any]) -> list[Any]:
        block, most = step.blocks[0], step.options.get("max", limits.USUAL_ROUNDS)
        values: list[Any] = []
        assert block.when is not None
        while await self._holds(
            block.when, inner := _round(scope, len(values)) | {"previous": values[-1] if values else None}
        ):
            if len(values) == most:
                why = f"{step.place}: `when` is still true after {most:,} rounds, which is its `max`"
                raise RunFailed(Code.LIMIT_EXCEEDED, why)
            values.append(await self._block(block, inner))
        return values

    async def _holds(self, condition: Template, scope: Scope) -> bool:
        if type(value := await self._fill(condition, scope)) is not bool:
            raise _erred(condition.path, f"it gave {kind_of(value)}, not true or false")
        return value

    async def _fill(self, template: Template, scope: Scope) -> Any:
        expressions = template.expressions
        if not expressions:
            return template.fill([])
        computed: Iterator[Any] = iter(())
        if others := [each for each in expressions if each.names is None]:
            try:
                computed = iter(await self._host.evaluate([e.text for e in others], scope, template.path))
            except ExpressionError as error:
                raise _erred(others[error.index].path, error.message) from None
        values, size_bytes = [], 0
        for each in expressions:
            try:
                values.append(value := next(computed) if each.names is None else _snapshot(each.names, scope))
                size_bytes += size_of(value)
            except BadInput as error:
                raise _over(each.path, error.message) from None
            except ValueError as error:
                raise _erred(each.path, str(error)) from None
            if size_bytes > limits.VALUE_BYTES:
                raise _over(each.path, f"a step's expressions may give {limits.VALUE_BYTES // 1000} KB")
        self._spend(size_bytes, template.path)
        try:
            return template.fill(values)
        except ValueError as error:
            raise _erred(template.path, str(error)) from None

    def _counted(self, value: Any, path: Path) -> Any:
        self._spend(size_of(value), path)
        return value

    def _spend(self, size_bytes: int, path: Path) -> None:
        self._bytes_left -= size_bytes
        if self._bytes_left < 0:
            raise _over(path, f"a run's values may come to {limits.VALUE_BYTES_A_RUN // 1_000_000} MB")


def _snapshot(names: Sequence[str], scope: Scope) -> Any:
    """`steps` and `errors` go on changing, and a value must not."""
    value = look_up(names, scope)
    return dict(value) if len(names) == 1 and type(value) is dict else value


def _inner(scope: dict[str, Any]) -> dict[str, Any]:
    return scope | {"steps": dict(scope["steps"]), "errors": dict(scope["errors"])}


def _round(scope: dict[str, Any], index: int) -> dict[str, Any]:
    """Each round has its own steps. The empty name, which no expression can use, holds the loops' indexes."""
    return _inner(scope) | {"index": index, "": (*scope[""], index)}


def _as_value(error: CodedError | Cancelled) -> dict[str, Any]:
    return {"code": error.code, "message": error.message}


def _erred(path: Path, message: str) -> RunFailed:
    return RunFailed(Code.EXPRESSION_FAILED, f"{place_of(path)}: {message}")


def _over(path: Path, message: str) -> Final:
    return Final(Code.LIMIT_EXCEEDED, f"{place_of(path)}: {message}")
