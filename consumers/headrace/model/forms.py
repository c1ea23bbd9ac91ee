"""Forms: hooks that a flow opens for a person, and that take one answer."""

import re
import secrets
from typing import Any

from msgspec import Struct

PATH = "/api/v1/forms"
# It lets the server tell a form's token wherever a flow has put it, and hide it from keys that may not answer.
TOKEN_PREFIX = "hrform_"
# A form has one letter, whoever sends it.
ANSWER_ID = "answer"

_TOKEN = re.compile(f"{TOKEN_PREFIX}[0-9a-f]{{32}}")
_HOOK_PREFIX = "@form "


class Form(Struct, frozen=True, omit_defaults=True):
    """What is asked, and of whom."""

    flow: str
    title: str
    fields: dict[str, dict[str, Any]] = {}
    assignee: str | None = None
    expires: int | None = None


def new_form_token() -> str:
    return TOKEN_PREFIX + secrets.token_hex(16)


def is_form_token(text: object) -> bool:
    return isinstance(text, str) and _TOKEN.fullmatch(text) is not None


def link_of(public_url: str | None, token: str) -> str:
    """With no `public_url`, it is a path on the server."""
    return f"{public_url or ''}{PATH}/{token}"


def hook_for(step: str) -> str:
    """The name of the hook that a form's step opens."""
    return _HOOK_PREFIX + step[:150]


def step_of(hook: str) -> str | None:
    """The step that opened a hook of this name, if the hook is a form."""
    return hook.removeprefix(_HOOK_PREFIX) if hook.startswith(_HOOK_PREFIX) else None
