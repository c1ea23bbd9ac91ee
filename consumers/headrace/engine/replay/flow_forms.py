"""A flow's `form` step: a hook that has a page, and takes one callback."""

from collections.abc import Callable
from typing import Any

from headrace.engine.replay.context import RunContext
from headrace.engine.replay.flow_actions import action
from headrace.engine.replay.hooks import RunHook
from headrace.flows.definition import Step
from headrace.flows.interpreter import Work
from headrace.flows.values import CODEC, as_seconds, as_text
from headrace.model.call_keys import CallKind
from headrace.model.durations import to_ms
from headrace.model.errors import Code, RunFailed
from headrace.model.forms import ANSWER_ID, Form, hook_for, link_of, new_form_token
from headrace.model.hooks import digest_of, letter_id
from headrace.model.journal import ListForm, OpenHook

_TITLE_CHARACTERS = 2000
_ASSIGNEE_CHARACTERS = 320
_NO_PUBLIC_URL = (
    "A form's `notify` needs the setting `public_url` (HEADRACE_PUBLIC_URL) on the workers: the address at which "
    "people reach `headrace serve`, such as https://headrace.example.com. In a test, use Kit(app, public_url=...)"
)
_EXPIRE = action("expire_form")


async def ask(ctx: RunContext, step: Step, arguments: dict[str, Any], notify: Callable[[str], Work]) -> Any:
    generation = ctx._generation
    key = generation.next_key(CallKind.HOOK.named(hook_for(step.label)))
    if (entry := generation.summary.hooks.get(key)) is None:
        form = _form(ctx._head.workflow, step, arguments, generation.now)
        generation.summary.add(
            entry := OpenHook(key, generation.now, new_form_token(), generation.public_url, form=form)
        )
    if not entry.reused:
        generation.summary.add_once(listed := key.follow_up("listed"), ListForm(listed, digest_of(entry.token)))
    hook = RunHook(generation, entry, CODEC)
    try:
        if step.blocks:
            await notify(link_of(hook.public_url(_NO_PUBLIC_URL), hook.token))
        return await _answers(ctx, step, hook, entry)
    finally:
        hook.close_if_run_goes_on()


def _form(flow: str, step: Step, arguments: dict[str, Any], now: int) -> Form:
    seconds = min(filter(None, (_timeout_of(step), step.timeout_seconds)), default=None)
    return Form(
        flow,
        as_text(arguments["title"])[:_TITLE_CHARACTERS],
        step.options.get("fields", {}),
        as_text(arguments.get("assignee")).strip()[:_ASSIGNEE_CHARACTERS] or None,
        None if seconds is None else now + to_ms(seconds),
    )


def _timeout_of(step: Step) -> float | None:
    return as_seconds(step.options["timeout"]) if "timeout" in step.options else None


async def _answers(ctx: RunContext, step: Step, hook: RunHook, entry: OpenHook) -> Any:
    if (seconds := _timeout_of(step)) is None:
        return await hook.wait()
    try:
        return await hook.wait(timeout=max(seconds - (ctx._generation.now - entry.at) / 1000, 0))
    except TimeoutError:
        pass
    # An answer may be stored at this very moment. It and the timeout compete for one id, so only one of them counts.
    expire = _EXPIRE.with_options(f"{step.label[:150]}: timeout", None, None)
    if await ctx._step(expire, (ctx._head.key, letter_id(hook.token, ANSWER_ID)), {}):
        raise RunFailed(Code.STEP_TIMEOUT, f"nobody answered the form {step.label} within {seconds:g} s")
    return await hook.wait()
