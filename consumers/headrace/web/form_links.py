"""Keeping forms' links from callers who may not answer forms.

A flow can put `form.url` anywhere: in a step's result, an error, a sub-process's input or a row. So it is hidden in
every answer's bytes, and not route by route.
"""

import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.model.forms import TOKEN_PREFIX

_PREFIX = TOKEN_PREFIX.encode()
# The start of a token too, since a preview may cut one short.
_TOKEN = re.compile(b"(?<=%s)[0-9a-f]{1,32}" % _PREFIX)
_LONGEST = len(_PREFIX) + 32


class HideFormLinks:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope.get("headrace.request")
        if request is None or request.caller.workspace is None or request.caller.manage:
            return await self._app(scope, receive, send)
        before = b""

        async def send_without_links(message: Message) -> None:
            nonlocal before
            if body := message.get("body"):
                # A token may lie across two parts. The length stays, since it may have been sent already.
                data = before + body
                if _PREFIX in data:
                    message["body"] = _TOKEN.sub(lambda token: b"x" * len(token[0]), data)[len(before) :]
                before = data[-_LONGEST:]
            await send(message)

        await self._app(scope, receive, send_without_links)
