"""What runs around users' code: input, lock, compensation, and saving state."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from headrace.engine.failures import describe_in_workflow, with_traceback
from headrace.engine.replay.calls import Call
from headrace.engine.replay.context import Continue, RunContext, lock_key
from headrace.engine.replay.generation import Mismatch, running_workflow, too_large_for_now
from headrace.engine.replay.recorded import Compensation
from headrace.engine.replay.tickets import Section
from headrace.model.errors import BadInput, Cancelled, Rejected, StepFailed
from headrace.model.features import Feature
from headrace.model.letters import Letter, Reply, reply_of
from headrace.model.payloads import MAX_BYTES, types_of
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.signatures import Signature


class Handled(NamedTuple):
    """An entity's `run` or handler is over. `result` is set if it called ctx.finish."""

    state: bytes
    result: bytes | None
    # The message that it handled, with its answer.
    answered: tuple[Letter, Reply] | None = None


async def run_workflow(ctx: RunContext, definition: WorkflowDefinition, input: bytes) -> bytes:
    signature, lock = definition.signature, definition.lock
    arguments = signature.arguments(input, types_of(input))
    if definition.tags is not None:
        ctx._tag_by_function(arguments[0] if arguments else None)
    if lock is None:
        return _result(ctx, signature, await _guarded(ctx, definition.code, (ctx, *arguments)))
    key: object = lock.key if lock.key is not None else f"workflow:{definition.name}"[:256]
    if callable(key):
        key = key(arguments[0] if arguments else None)
    async with Section(ctx._tickets, lock_key(key), lock, whole_run=True):
        return _result(ctx, signature, await _guarded(ctx, definition.code, (ctx, *arguments)))


def _result(ctx: RunContext, signature: Signature, value: Any) -> bytes:
    """No code can catch this refusal, so it is not journaled, and an operator's retry asks again."""
    if len(data := signature.result.store(value)) > MAX_BYTES and Feature.LARGE_VALUES not in ctx._generation.features:
        raise too_large_for_now(data, "the result")
    return data


async def start_entity(ctx: RunContext, definition: WorkflowDefinition, input: bytes) -> Handled:
    shape = definition.shape
    state = shape.first_state(input)
    entity = shape.load(state)
    if shape.run is not None:
        await _guarded(ctx, shape.run.method, (entity, ctx, *shape.run.signature.arguments(input, types_of(input))))
    return Handled(shape.save(entity, state), ctx._finished_with)


async def handle_message(ctx: RunContext, definition: WorkflowDefinition, state: bytes, letter: Letter) -> Handled:
    """Call an entity's handler. If it fails, its caller is told, the state is rolled back and the run goes on."""
    shape, summary = definition.shape, ctx._generation.summary
    try:
        entity = shape.load(state)
    except BadInput as error:
        raise Mismatch(f"the saved state does not fit: {error.message}") from None
    try:
        method, signature = shape.handler(letter.kind, letter.name)
        value = await _guarded(ctx, method, (entity, ctx, *signature.arguments(letter.payload, letter.types)))
        reply = reply_of(_result(ctx, signature, value)) if letter.kind == "update" else Reply()
        return Handled(shape.save(entity, state), ctx._finished_with, (letter, reply))
    except BaseException as error:
        run_is_cancelled = isinstance(error, Cancelled) and summary.stopped is not None
        if run_is_cancelled or ctx._generation.closed or isinstance(error, MemoryError):
            raise
        why = describe_in_workflow(error)
        why = why if isinstance(error, Rejected) else with_traceback(why, error, ctx._generation.handling)
        return Handled(state, None, (letter, Reply(failure=why)))


async def _guarded(ctx: RunContext, function: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> Any:
    running_workflow.set(ctx._generation)
    try:
        try:
            value = await function(*arguments)
        except Continue:
            await _join(ctx)
            raise
        if isinstance(value, Call):
            raise TypeError("the workflow returned a ctx call and not its result: put await before it")
        if (ctx._generation.unobserved or len(ctx._generation.tasks) > 1) and not ctx._generation.closed:
            await _join(ctx)
    except (Continue, MemoryError):
        raise
    except BaseException as error:
        if (ctx._compensations or isinstance(error, Cancelled)) and not ctx._generation.closed:
            await _clean_up(ctx, error)
        raise
    return value


async def _join(ctx: RunContext) -> None:
    """Wait for calls that were made and never awaited, and for cancelled branches to finish their clean-up."""
    generation = ctx._generation
    while generation.unobserved:
        await next(iter(generation.unobserved))
    for task in [task for task in generation.tasks if task.cancelled]:
        try:
            await task
        except (Exception, Cancelled) as error:
            if error is not task.error:
                raise


async def _clean_up(ctx: RunContext, error: BaseException) -> None:
    generation = ctx._generation
    generation.shielded = True
    branches = [task for task in generation.tasks if task is not generation.current]
    if not isinstance(error, Cancelled):
        generation.interrupt(Cancelled("The workflow has failed"))
    for task in branches:
        task.cancelled = True
    generation.unobserved.clear()
    await _join(ctx)
    if ctx._compensations:
        generation.wind_down_strays()
    first_failure: StepFailed | None = None
    while ctx._compensations:
        try:
            await Compensation(generation, *ctx._compensations.pop())
        except StepFailed as failed:
            first_failure = first_failure or failed
    if first_failure is not None:
        raise first_failure
