"""A lane's step threads. They serve workspaces in turn, and no tenant beyond its share."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Protocol

from headrace.fleet.tasks import Tasks

# Past this many threads that never returned, a lane stops replacing them.
MAX_BLOCKED = 256


class Work(Protocol):
    @property
    def workspace(self) -> str: ...

    def execute(self) -> None:
        """Runs on a step thread."""

    def returned(self) -> None:
        """Runs on the event loop, afterwards."""


ShareOf = Callable[[int, str], int]


class Threads(Protocol):
    @property
    def busy(self) -> int: ...

    @property
    def blocked(self) -> int: ...

    def resize(self, size: int) -> None: ...

    def submit(self, work: Work) -> None: ...

    def withdraw(self, work: Work) -> bool:
        """True if it had not started, and now never will."""

    def replace(self, work: Work) -> bool:
        """Stop counting the thread that runs it. False if there is none."""


class ThreadPool:
    def __init__(self, name: str, tasks: Tasks, share_of: ShareOf) -> None:
        self._name = name
        self._tasks = tasks
        self._share_of = share_of
        self._changed = threading.Condition()
        self._size = 0
        self._threads = 0
        self._idle = 0
        # A plain dict would step over every removed entry to find its first.
        self._queues: dict[str, OrderedDict[Work, None]] = {}
        self._running: set[Work] = set()
        self._running_by_workspace: Counter[str] = Counter()
        self._returned: deque[Work] = deque()
        self._loop_is_told = False
        self.blocked = 0

    @property
    def busy(self) -> int:
        return len(self._running)

    def resize(self, size: int) -> None:
        with self._changed:
            self._size = size
            self._idle = 0
            self._changed.notify_all()
            for _ in range(min(size, sum(map(len, self._queues.values())))):
                self._rouse()

    def submit(self, work: Work) -> None:
        with self._changed:
            self._queues.setdefault(work.workspace, OrderedDict())[work] = None
            self._rouse()

    def withdraw(self, work: Work) -> bool:
        with self._changed:
            queue = self._queues.get(work.workspace)
            if queue is None or work not in queue:
                return False
            del queue[work]
            if not queue:
                del self._queues[work.workspace]
            return True

    def replace(self, work: Work) -> bool:
        with self._changed:
            if work not in self._running or self.blocked >= MAX_BLOCKED:
                return False
            self._forget(work)
            self._threads -= 1
            self.blocked += 1
            self._rouse()
            return True

    def _rouse(self) -> None:
        if self._idle:
            self._idle -= 1
            self._changed.notify()
        elif self._threads < self._size:
            self._threads += 1
            threading.Thread(target=self._serve, name=f"headrace-step-{self._name}", daemon=True).start()

    def _forget(self, work: Work) -> None:
        self._running.remove(work)
        self._running_by_workspace[work.workspace] -= 1
        if not self._running_by_workspace[work.workspace]:
            del self._running_by_workspace[work.workspace]

    def _next(self) -> Work | None:
        for workspace, queue in self._queues.items():
            if self._running_by_workspace[workspace] < self._share_of(self._size, workspace):
                work, _ = queue.popitem(last=False)
                del self._queues[workspace]
                if queue:
                    self._queues[workspace] = queue
                self._running.add(work)
                self._running_by_workspace[workspace] += 1
                return work
        return None

    def _serve(self) -> None:
        while True:
            with self._changed:
                while self._threads <= self._size and (work := self._next()) is None:
                    self._idle += 1
                    self._changed.wait()
                if self._threads > self._size:
                    self._threads -= 1
                    return
            assert work is not None
            work.execute()
            with self._changed:
                replaced = work not in self._running
                if replaced:
                    self.blocked -= 1
                else:
                    self._forget(work)
                self._returned.append(work)
                tell, self._loop_is_told = not self._loop_is_told, True
            if tell and not self._tasks.closed:
                self._tasks.loop.call_soon_threadsafe(self._tasks.guarded, self._collect)
            if replaced:
                return

    def _collect(self) -> None:
        self._loop_is_told = False
        while self._returned:
            self._returned.popleft().returned()
