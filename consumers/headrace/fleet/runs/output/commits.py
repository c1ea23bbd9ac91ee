"""The writes that the logs of all this process's runs share, and the bound on what they have yet to write."""

import threading
from collections.abc import Container, Sequence

from headrace.fleet.runtime.lease import Lease
from headrace.fleet.runtime.policy import PolicyCache
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.features import Feature
from headrace.model.runs import Head
from headrace.model.streams import LogPage
from headrace.plumbing.batching import BatchedEach
from headrace.store.database import WriteRefused
from headrace.store.store import Store

# Less than an erasure takes, so that no page is written unnoticed after its end.
_ERASURES_KNOWN_MS = 2000


class LogCommits:
    """`mark` and `append` give True, or False if the run has another owner, or the reason why MongoDB refused."""

    def __init__(
        self, store: Store, tasks: Tasks, lease: Lease, policy: PolicyCache, features: Container[str], keep_ms: int
    ) -> None:
        self.logs = store.streams
        self._store = store
        self._lease = lease
        self._policy = policy
        self._features = features
        self._keep_ms = keep_ms
        # It guards every log's queue, and all that steps' threads share with the event loop there.
        self.lock = threading.Lock()
        self.unwritten_bytes = 0
        self.mark = BatchedEach(tasks, self._mark, width=2)
        self.append = BatchedEach(tasks, self._append, width=2, max_items=200)

    @property
    def fleet_is_ready(self) -> bool:
        return Feature.STREAMS in self._features

    async def trim(self, key: str) -> None:
        await self.logs.trim(key, self._store.now() - self._keep_ms)

    async def _mark(self, heads: list[Head]) -> Sequence[bool | str]:
        try:
            marked = await self._store.heads.set_streams(heads)
        except WriteRefused as refusal:
            return [str(refusal)] * len(heads)
        return [head.key in marked for head in heads]

    async def _append(self, pages: list[tuple[Head, LogPage]]) -> Sequence[bool | str]:
        outcome = await self.logs.append([(head.key, page) for head, page in pages])
        removed = await self._removed([head for head, _ in pages])
        if removed:
            await self.logs.withdraw([(head.key, page) for head, page in pages if head.key in removed])
        return [
            outcome.refused.get(index) or (index not in outcome.fenced and head.key not in removed)
            for index, (head, _) in enumerate(pages)
        ]

    async def _removed(self, heads: list[Head]) -> set[str]:
        """The runs that have been removed with their fences, so that nothing else would remove a late page."""
        policy = self._policy
        await policy.refresh(_ERASURES_KNOWN_MS)
        removed = {head.key for head in heads if policy.erasures and policy.is_erased(head.workspace, head.created)}
        if late := [head for head in heads if not self._lease.allows(head.owner)]:
            stored = await self._store.heads.peek([head.key for head in late], ("order", "deleted", "expiring"))
            for head in late:
                now = stored.get(head.key, {})
                if now.get("order") != head.order or "deleted" in now or "expiring" in now:
                    removed.add(head.key)
        return removed
