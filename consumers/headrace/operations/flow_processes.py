"""A few child processes for work whose cost a tenant decides: trying a draft, and replaying a run for its path."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

from headrace.fleet.runtime.pipes import Child
from headrace.model.errors import BadInput, Code, Unavailable

CPU_SECONDS = 5
MEMORY_MB = 400
_PROCESSES = 2
_WAITING_A_WORKSPACE, _WAITING = 4, 32
# For a process that gets no CPU.
_PATIENCE_SECONDS = 60
_IDLE_SECONDS = 120


class TooManyWaiting(Unavailable):
    pass


class FlowProcesses:
    """A workspace has one of them at a time, so it cannot keep the others waiting."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._free = asyncio.Semaphore(_PROCESSES)
        # Each workspace's turn, and how many hold or await it.
        self._turns: dict[str, tuple[asyncio.Lock, int]] = {}
        # Each with the task that ends it if it stays idle.
        self._idle: list[tuple[Child, asyncio.Task[None]]] = []

    async def run(self, workspace: str, what: str, prepare: Callable[[], Awaitable[Callable[[], bytes]]]) -> bytes:
        """Call what `prepare` gives in a child. It is prepared only once it has its turn, which bounds the memory.

        Raises the BadInput that it raises, or one for a limit that it passes.
        """
        turn, count = self._turns.get(workspace) or (asyncio.Lock(), 0)
        if count >= _WAITING_A_WORKSPACE or sum(each for _, each in self._turns.values()) >= _WAITING:
            raise TooManyWaiting("Too many trials and paths of flows are waiting")
        self._turns[workspace] = turn, count + 1
        try:
            async with turn, self._free:
                answer = await self._ask(await prepare(), what)
        finally:
            if count := self._turns.pop(workspace)[1] - 1:
                self._turns[workspace] = turn, count
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        while self._idle:
            await self._take_idle().close()

    async def _ask(self, work: Callable[[], bytes], what: str) -> bytes | Exception:
        child = await self._child()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                answer: bytes | Exception = await child.ask(work)
        except EOFError:
            is_late = await child.close(1) == -signal.SIGPROF
            limit = f"{self._cpu_seconds:g} s of CPU time" if is_late else f"{MEMORY_MB} MB of memory"
            raise BadInput(Code.LIMIT_EXCEEDED, f"{what} was stopped: it may take {limit}") from None
        except BaseException as error:
            await child.close()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"The machine is too busy for {what}") from None
            raise
        self._idle.append((child, asyncio.create_task(self._expire(child))))
        return answer

    async def _child(self) -> Child:
        while self._idle:
            if (child := self._take_idle()).status is None:
                return child
            await child.close()
        child = Child("headrace.operations.flow_child")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await child.ask((MEMORY_MB, self._cpu_seconds))
        except BaseException as error:
            await child.close()
            if isinstance(error, EOFError | OSError):
                raise Unavailable("The process for trials and paths of flows did not start") from None
            raise
        return child

    def _take_idle(self) -> Child:
        child, expiry = self._idle.pop()
        expiry.cancel()
        return child

    async def _expire(self, child: Child) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        self._idle = [each for each in self._idle if each[0] is not child]
        await child.close()
