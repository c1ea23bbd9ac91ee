"""Asking the sandbox for the group of a start. Its key function and its input's validators are users' code."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from headrace.engine.rules import groups
from headrace.fleet.isolation.sandbox import Kind, Request, Sandbox
from headrace.fleet.runtime.tasks import wait_for_event
from headrace.model.groups import Group
from headrace.model.runs import Failure, Head

# A start, its controls, and its input with its types.
Question = tuple[Head, groups.Controls, bytes, str]
Answer = tuple[Head, Group | Failure]


async def find_groups(
    sandbox: Sandbox, questions: Sequence[Question], patience_seconds: float
) -> AsyncIterator[list[Answer]]:
    """Give answers as they come, until there are no more or none has come for `patience_seconds`."""
    changed, loop = asyncio.Event(), asyncio.get_running_loop()
    waiting = []
    for head, controls, json, types in questions:
        request = Request(controls.call_for(head, json, types), len(json), head.workspace, head.workspace, changed, "")
        if request.call is not None:
            sandbox.submit(kind_for(head), request)
        waiting.append((head, controls, request))
    known: dict[tuple[object, ...], Group] = {}

    def answer(head: Head, controls: groups.Controls, key: str | Failure) -> Answer:
        if isinstance(key, Failure):
            return head, key
        if (group := known.get(alike := (head.workspace, head.workflow, head.joins, key))) is None:
            group = groups.group_of(head, controls, key)
            if group.max_wait_ms:
                known[alike] = group
        return head, group

    try:
        until = loop.time() + patience_seconds
        while waiting:
            if answers := [answer(head, its, request.result) for head, its, request in waiting if request.call is None]:
                waiting = [each for each in waiting if each[2].call is not None]
                yield answers
                until = loop.time() + patience_seconds
            elif loop.time() < until:
                await wait_for_event(changed, until - loop.time())
            else:
                return
    finally:
        for _, _, request in waiting:
            request.withdraw()


def kind_for(head: Head) -> Kind:
    return "triggers" if head.flow is None else "expressions"
