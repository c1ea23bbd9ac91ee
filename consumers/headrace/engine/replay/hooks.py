"""A workflow's hooks. A callback is a signal under a name that only its hook has, and is awaited like any other."""

import secrets
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from headrace.engine.failures import AwaitsUpgrade
from headrace.engine.replay.calls import Call
from headrace.engine.replay.signals import SignalWait
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.durations import Duration, to_ms
from headrace.model.errors import BadInput, Code, ConfigError, HeadraceError
from headrace.model.features import Feature
from headrace.model.hooks import HOOK_ENDED, TOKEN_BYTES, signal_name, url_of
from headrace.model.journal import Failed, HookAddress, OpenHook
from headrace.model.letters import Letter, Reply
from headrace.model.payloads import check_name
from headrace.model.runs import failure
from headrace.sdk.callbacks import Callback, Headers
from headrace.sdk.codec import UNHINTED, Codec
from headrace.sdk.steps import running_step
from headrace.sdk.values.hints import is_record
from headrace.sdk.values.schemas import json_schema_of

if TYPE_CHECKING:
    from headrace.engine.replay.generation import Generation

# The follow-ups of a hook's key that say when each wait began and ended. A fork must know.
WAIT_BEGAN, WAIT_ENDED = "began", "ended"
_NO_PUBLIC_URL = (
    "hook.url needs the setting `public_url` (HEADRACE_PUBLIC_URL) on the workers: the address at which callers reach "
    "`headrace serve`, such as https://headrace.example.com. In a test, use Kit(app, public_url=...)"
)


def open_hook(generation: "Generation", hint: Any, name: str | None, of_entity: bool) -> "RunHook":
    if isinstance(hint, str):
        raise TypeError("ctx.hook(type=) takes the type itself, not its name; to name the hook, use name=")
    if isinstance(hint, dict | list | int | float) or is_record(type(hint)):
        raise TypeError(f"ctx.hook(type=) takes a type, and not a value of one: write type={type(hint).__name__}")
    codec, schema = _checks_of(hint)
    if name is None:
        name = hint.__name__ if isinstance(hint, type) and hint is not UNHINTED else "callback"
    key = generation.next_key(CallKind.HOOK.named(check_name(name, "the hook's name")))
    if (entry := generation.summary.hooks.get(key)) is None:
        if Feature.HOOKS not in generation.features:
            generation.abort(AwaitsUpgrade(Feature.HOOKS))
            raise GeneratorExit
        token = secrets.token_hex(TOKEN_BYTES)
        entry = OpenHook(key, generation.now, token, generation.public_url, schema, of_entity)
        generation.summary.add(entry)
    return RunHook(generation, entry, codec)


class RunHook:
    def __init__(self, generation: "Generation", entry: OpenHook, codec: Codec) -> None:
        self._generation = generation
        self._entry = entry
        self._codec = codec
        self._signal = signal_name(entry.call, entry.token)
        self._waits = 0
        # Why no more callbacks can come.
        self._ended: str | None = None
        generation.add_hook(self._signal, self)

    def __repr__(self) -> str:
        return f"Hook({self._entry.call.name!r})"

    def __await__(self) -> NoReturn:
        raise TypeError("a hook is not awaited: write `hook = ctx.hook()`, and then `await hook.wait()`")

    @property
    def token(self) -> str:
        return self._entry.token

    @property
    def url(self) -> str:
        return url_of(self.public_url(_NO_PUBLIC_URL), self.token)

    def public_url(self, if_missing: str) -> str:
        return self._entry.public_url or self._later_public_url(if_missing)

    def wait(self, *, timeout: Duration | None = None) -> Call:
        return self._wait(timeout, whole=False)

    def receive(self, *, timeout: Duration | None = None) -> Call:
        return self._wait(timeout, whole=True)

    def close(self) -> None:
        self._generation.next_key(CallKind.WAIT.named())
        self._close()

    def close_if_run_goes_on(self) -> None:
        """As `close`, but it is no clean-up: if the run now fails, a retry finds the hook as it was."""
        if not self._generation.closed:
            self._end("it is closed")
            self._generation.hooks_to_close.append(self)

    def _close(self) -> None:
        generation = self._generation
        generation.summary.close_hook(self._entry, generation.now)
        self._end("it is closed")
        for letter in generation.signals.discard(self._signal):
            generation.signals.refuse(letter, HOOK_ENDED)

    def _later_public_url(self, if_missing: str) -> str:
        """Its lack is journaled too, since the code may catch the error. A retry of the failure voids that."""
        generation, key = self._generation, self._entry.call
        addresses = generation.summary.hook_addresses
        if key not in addresses and running_step.get() is None and not generation.closed:
            generation.summary.add(HookAddress(key, generation.public_url))
        if public_url := addresses.get(key, generation.public_url):
            return public_url
        error = ConfigError(if_missing)
        if running_step.get() is None:
            generation.handling.note_origin(error, Failed(key, generation.now, failure(Code.WORKFLOW_ERROR, "")))
        raise error

    def _wait(self, timeout: Duration | None, *, whole: bool) -> Call:
        generation, key, timeout_ms = self._generation, self._entry.call, None if timeout is None else to_ms(timeout)
        generation.next_key(CallKind.WAIT.named())
        self._waits += 1
        began, ended = (key.follow_up(f"{what}{self._waits}") for what in (WAIT_BEGAN, WAIT_ENDED))
        generation.fact(began, 0)
        wait = _HookWait(generation, self._signal, self._codec, timeout_ms, ended, whole)
        if self._ended is not None:
            wait.end(error=self._no_more())
        return wait

    def _end(self, why: str) -> None:
        self._ended = self._ended or why
        for wait in list(self._generation.signals.waits.get(self._signal, ())):
            wait.end(error=self._no_more())

    def _no_more(self) -> HeadraceError:
        return HeadraceError(f"no more callbacks can come to hook {self._entry.call.name}: {self._ended}")


class _HookWait(SignalWait):
    __slots__ = ("_ended_key", "_generation", "_whole")

    def __init__(
        self, generation: "Generation", name: str, codec: Codec, timeout_ms: int | None, ended_key: CallKey, whole: bool
    ) -> None:
        self._generation, self._ended_key, self._whole = generation, ended_key, whole
        super().__init__(generation, name, codec, timeout_ms)

    def read(self, letter: Letter) -> Any:
        if (request := letter.request) is None:
            raise BadInput(Code.INVALID_MESSAGE, "a signal cannot answer a hook; send a callback with the hook's token")
        payload = super().read(letter)
        if not self._whole:
            return payload
        body = bytes(letter.payload) if request.body is None else request.body
        return Callback(payload, request.id, body, Headers(request.headers))

    def end(self, value: Any = None, error: BaseException | None = None) -> None:
        if not (self.done or self._generation.closed):
            self._generation.fact(self._ended_key, int(error is None))
        super().end(value, error)

    def timed_out(self) -> TimeoutError:
        return TimeoutError(f"no callback to hook {self._ended_key.name} came in time")


def close_ended(generation: "Generation") -> None:
    """The run has gone on past the ends of these hooks."""
    for hook in generation.hooks_to_close:
        hook._close()
    generation.hooks_to_close.clear()


def takes(generation: "Generation", letter: Letter) -> bool:
    """Whether a callback's hook is still open. One may have ended while the callback was on its way."""
    hook = generation.hooks.get(letter.name)
    if hook is None or hook._ended is not None:
        generation.summary.answer(letter, Reply(failure=HOOK_ENDED))
        return False
    return True


def leave_to_origin(generation: "Generation") -> None:
    """A fork has got past the entries of one origin, whose hooks go on taking that run's callbacks alone."""
    summary = generation.summary
    origins_left = len(summary.origins) - len(generation.origins)
    for hook in list(generation.hooks.values()):
        if hook._entry.reused and summary.hook_origins[hook._entry.call] < origins_left:
            hook._end("this run is a fork, and the hook is its origin's; fork from an earlier step, or restart")


def _checks_of(hint: Any) -> tuple[Codec, str]:
    try:
        hash(hint)
    except TypeError:
        return _cached_checks.__wrapped__(hint)
    return _cached_checks(hint)


@lru_cache(maxsize=256)
def _cached_checks(hint: Any) -> tuple[Codec, str]:
    codec = Codec(hint, "the callback's payload").for_storing()
    return codec, json_schema_of(codec.hint)
