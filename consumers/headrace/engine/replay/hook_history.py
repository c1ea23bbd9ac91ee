"""What a journal says of its hooks, with no workflow code: which are open, and which a fork could reuse."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.engine.replay.history import without_voided
from headrace.engine.replay.hooks import WAIT_BEGAN, WAIT_ENDED
from headrace.model.call_keys import CallKey, CallKind
from headrace.model.hooks import signal_name
from headrace.model.journal import CloseHook, Entry, Fact, HookAddress, OpenHook, Received, WriteDeadLetter


@dataclass
class PastHook:
    entry: OpenHook
    public_url: str | None
    closed: bool = False
    waits_begun: int = 0
    waits_ended: int = 0
    # The waits that ended with a callback.
    answers: int = 0
    # The ids of the callbacks that the run has had and not refused.
    callbacks: set[str] = field(default_factory=set)

    @property
    def is_awaited(self) -> bool:
        return self.waits_begun > self.waits_ended


def hook_of(call: CallKey) -> CallKey:
    """The hook that a key or its follow-up belongs to."""
    return CallKey.of(call.series, call.number)


def hooks_in(journal: Sequence[Entry]) -> list[PastHook]:
    """Those of the present generation, oldest first."""
    hooks: dict[CallKey, PastHook] = {}
    by_signal: dict[str, PastHook] = {}
    for entry in without_voided(journal):
        match entry:
            case OpenHook():
                hooks[entry.call] = by_signal[signal_name(entry.call, entry.token)] = PastHook(entry, entry.public_url)
            case HookAddress():
                hooks[entry.call].public_url = entry.public_url
            case CloseHook():
                hooks[entry.call].closed = True
            case Fact() if entry.call.kind == CallKind.HOOK:
                hook, what = hooks[hook_of(entry.call)], entry.call.rpartition(".")[2]
                hook.waits_begun += what.startswith(WAIT_BEGAN)
                hook.waits_ended += what.startswith(WAIT_ENDED)
                hook.answers += entry.value
            case Received(letter=letter) if letter.name in by_signal:
                by_signal[letter.name].callbacks.add(letter.id)
            case WriteDeadLetter(letter=letter) if letter is not None and letter.name in by_signal:
                by_signal[letter.name].callbacks.discard(letter.id)
    return list(hooks.values())
