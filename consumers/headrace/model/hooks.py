"""Hooks: addresses at which a run takes callbacks from anyone who has the token."""

import hashlib
import re

from msgspec import Struct

from headrace.model.call_keys import CallKey
from headrace.model.errors import Code
from headrace.model.forms import Form, step_of
from headrace.model.runs import Failure

PATH = "/api/v1/hooks"
TOKEN_BYTES = 16
MAX_BODY_BYTES = 900_000
# What may wait in the inbox for one hook.
MAX_UNREAD = 1000
MAX_UNREAD_BYTES = 16_000_000
HOOK_ENDED = Failure(Code.RUN_FINISHED.value, "The hook had ended before the workflow read this callback")

_TOKEN = re.compile(f"[0-9a-f]{{{2 * TOKEN_BYTES}}}")
_SIGNAL = re.compile(r"@hook (.*) [0-9a-f]{16}", re.DOTALL)


class StoredHook(Struct, frozen=True, omit_defaults=True):
    """What a sender needs to know of a hook."""

    # The name of the signals that its callbacks become.
    signal: str
    # The JSON Schema of its payloads, if it has a type.
    schema: str = ""
    # An entity's handler opened it, so its callbacks must pass the messages that wait for that handler.
    of_entity: bool = False
    # Only a form has these. Lists give its link.
    form: Form | None = None
    token: str = ""
    public_url: str | None = None


def is_token(text: object) -> bool:
    return isinstance(text, str) and _TOKEN.fullmatch(text) is not None


def digest_of(token: str) -> str:
    """What a hook is found by. It does not give the token back."""
    return hashlib.sha256(token.encode()).hexdigest()[:32]


def letter_id(token: str, id: str) -> str:
    """It takes the token to know, so no signal can use a callback's id up. A hook's letters sort together."""
    return f"{digest_of(token)[:16]}/{hashlib.sha256(f'{token}{id}'.encode()).hexdigest()[:32]}"


def url_of(public_url: str, token: str) -> str:
    return f"{public_url}{PATH}/{token}"


def signal_name(call: CallKey, token: str) -> str:
    """No two hooks share one, even in different generations of a run."""
    return f"@hook {call.name} {digest_of(token)[:16]}"


def hook_name(signal: str) -> str | None:
    """The name of the hook that these signals are for. None for any other signal."""
    return match[1] if (match := _SIGNAL.fullmatch(signal)) else None


def describe_signal(signal: str) -> str:
    if (name := hook_name(signal)) is None:
        return f"signal {signal}"
    return f"a callback to hook {name}" if (step := step_of(name)) is None else f"the answer to the form {step}"
