"""Sending a flow's expressions to the sandbox."""

import asyncio
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from headrace.engine.rules.functions import ExpressionCall
from headrace.fleet.isolation.sandbox import Request, Sandbox
from headrace.flows import limits
from headrace.flows.expressions import ExpressionError, Scope, data_for
from headrace.flows.values import CODEC
from headrace.model.errors import BadInput
from headrace.model.payloads import SMALL_BYTES, types_of
from headrace.model.runs import Failure
from headrace.sdk.steps import current_step

# A workspace has this many calls in the sandbox, or one if its data is large.
_AT_ONCE = 32


class _Turns:
    def __init__(self) -> None:
        self.encoding, self.room = asyncio.Lock(), asyncio.Semaphore(_AT_ONCE)


class Evaluator:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._turns: WeakValueDictionary[str, _Turns] = WeakValueDictionary()

    async def __call__(self, texts: Sequence[str], scope: Scope) -> dict[str, Any]:
        """Gives `values`, an `error` or the `limit` that was passed."""
        workspace = current_step().workspace
        turns = self._turns.setdefault(workspace, _Turns())
        async with turns.room:
            async with turns.encoding:
                try:
                    data = CODEC.encode(data_for(texts, scope))
                except BadInput as error:
                    return {"limit": error.message}
                if len(data) > limits.READ_BYTES:
                    return {"limit": f"a step's expressions may read {limits.READ_BYTES // 1_000_000} MB"}
                if len(data) > 16 * SMALL_BYTES:
                    return await self._ask(workspace, texts, data)
            return await self._ask(workspace, texts, data)

    async def _ask(self, workspace: str, texts: Sequence[str], data: bytes) -> dict[str, Any]:
        call = ExpressionCall(list(texts), bytes(data), types_of(data))
        request = Request(call, len(data), workspace, workspace, asyncio.Event())
        self.sandbox.submit("expressions", request)
        try:
            await request.changed.wait()
        finally:
            request.withdraw()
        if isinstance(result := request.result, Failure):
            return {"limit": result.message}
        return (
            {"error": list(result.args)} if isinstance(result, ExpressionError) else {"values": CODEC.decode(*result)}
        )
