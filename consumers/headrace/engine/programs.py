"""What runs around users' code: input, lock, compensation, and what its outcome means for the run."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Raw

from headrace.engine.context import Continue, RunContext, lock_key
from headrace.engine.tickets import Section
from headrace.engine.turn import Mismatch, StepCall
from headrace.model.errors import BadInput, Cancelled, Code, CodedError, Rejected, StepFailed
from headrace.model.journal import Ended, Failed
from headrace.model.letters import Letter, Reply
from headrace.model.runs import Failure, Status, failure
from headrace.sdk.app import WorkflowDefinition

CLEANED_UP = "its clean-up has run, so it cannot go on from the failure; start a new run"


class Handled(NamedTuple):
    """An entity's turn is over. `result` is set if it called ctx.finish."""

    state: bytes
    result: bytes | None


async def run_workflow(ctx: RunContext, definition: WorkflowDefinition, input: bytes | Raw) -> bytes:
    signature, lock = definition.signature, definition.lock
    arguments = signature.arguments(input)
    if lock is None:
        return signature.result.store(await _guarded(ctx, definition.code, (ctx, *arguments)))
    key: object = lock.key if lock.key is not None else f"workflow:{definition.name}"[:256]
    if callable(key):
        key = key(arguments[0] if arguments else None)
    async with Section(ctx._tickets, lock_key(key), lock, whole_run=True):
        return signature.result.store(await _guarded(ctx, definition.code, (ctx, *arguments)))


async def start_entity(ctx: RunContext, definition: WorkflowDefinition, input: bytes) -> Handled:
    shape = definition.shape
    state = shape.first_state(input)
    entity = shape.load(state)
    if shape.run is not None:
        await _guarded(ctx, shape.run.method, (entity, ctx, *shape.run.signature.arguments(input)))
    return Handled(shape.save(entity, state), ctx._finished_with)


async def handle_message(ctx: RunContext, definition: WorkflowDefinition, state: Raw, letter: Letter) -> Handled:
    """Whatever goes wrong in a handler is its caller's concern: the state is rolled back and the run goes on."""
    shape, books = definition.shape, ctx._turn.books
    try:
        entity = shape.load(state)
    except BadInput as error:
        raise Mismatch(f"the saved state does not fit: {error.message}") from None
    try:
        method, signature = shape.handler(letter.kind, letter.name)
        value = await _guarded(ctx, method, (entity, ctx, *signature.arguments(letter.payload)))
        reply = Reply(Raw(signature.result.store(value))) if letter.kind == "update" else Reply()
        handled = Handled(shape.save(entity, state), ctx._finished_with)
    except MemoryError:
        raise
    except Exception as error:
        reply, handled = Reply(failure=describe(error)), Handled(bytes(state), None)
    books.answer(letter, reply)
    return handled


async def _guarded(ctx: RunContext, function: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]) -> Any:
    try:
        try:
            value = await function(*arguments)
        except Continue:
            await _join(ctx)
            raise
        if ctx._turn.unobserved or len(ctx._turn.tasks) > 1:
            await _join(ctx)
    except (Exception, Cancelled) as error:
        if ctx._compensations or isinstance(error, Cancelled):
            await _clean_up(ctx, error)
        raise
    return value


async def _join(ctx: RunContext) -> None:
    """Calls that were made and never awaited still count, and cancelled branches finish their clean-up."""
    turn = ctx._turn
    while turn.unobserved:
        await next(iter(turn.unobserved))
    for task in [task for task in turn.tasks if task.cancelled]:
        try:
            await task
        except (Exception, Cancelled) as error:
            if error is not task.error:
                raise


async def _clean_up(ctx: RunContext, error: BaseException) -> None:
    turn = ctx._turn
    turn.shielded = True
    branches = [task for task in turn.tasks if task is not turn.current]
    if not isinstance(error, Cancelled):
        turn.interrupt(Cancelled("The workflow has failed"))
    for task in branches:
        task.cancelled = True
    turn.unobserved.clear()
    await _join(ctx)
    first_failure: StepFailed | None = None
    while ctx._compensations:
        try:
            await StepCall(turn, *ctx._compensations.pop())
        except StepFailed as failed:
            first_failure = first_failure or failed
    if first_failure is not None:
        raise first_failure


def describe(error: BaseException, code: str = Code.WORKFLOW_ERROR) -> Failure:
    if isinstance(error, CodedError | Cancelled):
        return failure(
            error.code, str(error.message), "Rejected" if isinstance(error, Rejected) else getattr(error, "type", "")
        )
    name = type(error).__name__
    try:
        text = str(error)
    except Exception:
        text = ""
    return failure(code, f"{name}: {text}" if text else name, name)


def ending(error: BaseException, actions: int, now: int) -> Ended:
    """How a run ends when its code raises, and whether an operator can take it up from there."""
    if isinstance(error, Cancelled):
        return stopped(describe(error), now)
    chain = [vars(each) for each in _chain(error)]
    origin = next((marks for marks in chain if "headrace_entry" in marks), None)
    entry: Failed | None = origin["headrace_entry"] if origin else None
    no_retry = None
    if any("headrace_cleaned" in marks for marks in chain) or (
        origin and origin.get("headrace_actions", actions) != actions
    ):
        no_retry = CLEANED_UP
    elif entry and entry.call.startswith("@child") and entry.child_retries is None:
        no_retry = "the child that it waited for cannot be retried"
    return Ended(Status.FAILED, now, failure=describe(error), culprit=entry.call if entry else None, no_retry=no_retry)


def stopped(why: Failure, now: int) -> Ended:
    if why.code == Code.DEADLINE_EXCEEDED:
        return Ended(Status.FAILED, now, failure=why, no_retry="its deadline has passed")
    return Ended(Status.CANCELLED, now, failure=why)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
