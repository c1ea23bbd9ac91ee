"""A steady stream of runs. What each one is follows from its number, so nothing need be remembered."""

import asyncio
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from headrace import AsyncClient, Unavailable
from tests.support.waiting import wait_for

APP = "tests.chaos.app:app"
UNTHROTTLED = {"throttle__soft": "1000000/min", "throttle__hard": "100000000/h"}
WORKSPACES = 5
_MIX = ["locked"] * 4 + (["slow", "parent", "signalled"] + ["quick"] * 21) * 4
_LOCK_KEYS = 8
_TICK_SECONDS = 0.2
# After an outage the load catches up, at no more than this many times its rate.
_CATCH_UP = 2


class Planned(NamedTuple):
    workspace: str
    run_id: str
    workflow: str
    input: str | None = None

    @property
    def key(self):
        return f"{self.workspace}/{self.run_id}"

    @property
    def children(self):
        count = 2 if self.workflow == "parent" else 0
        return [Planned(self.workspace, f"{self.run_id}.{n}", "quick") for n in range(count)]


def planned(number):
    """The locked runs of a round share a key and arrive together, so they queue."""
    round, place = divmod(number, len(_MIX))
    if _MIX[place] == "locked":
        return Planned(f"w{round % WORKSPACES}", f"r{number}", "locked", f"k{round % _LOCK_KEYS}")
    return Planned(f"w{number % WORKSPACES}", f"r{number}", _MIX[place])


def heads_of(runs):
    """How many runs the first `runs` make, with their children."""
    rounds, rest = divmod(runs, len(_MIX))
    return runs + 2 * (rounds * _MIX.count("parent") + _MIX[:rest].count("parent"))


class Load:
    """Sends from a thread, and repeats whatever Kafka did not acknowledge, as a careful caller would."""

    def __init__(self, settings, rate, most_heads=lambda: float("inf")):
        """It waits rather than pass `most_heads()`, so that a starved machine is not buried."""
        self._most_heads = most_heads
        self.sent = 0
        self.resends = 0
        self.hogs = []
        self._settings = settings
        self._rate = rate
        self._owed = 0.0
        self._hogs_wanted = 0
        self._finishing = threading.Event()
        self._abandoned = threading.Event()

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._sending = self._thread.submit(asyncio.run, self._send())
        return self

    def __exit__(self, *_):
        self._abandoned.set()
        self._finishing.set()
        self._thread.shutdown()

    @property
    def heads(self):
        return heads_of(self.sent) + len(self.hogs)

    def runs(self):
        tops = [planned(number) for number in range(self.sent)]
        return [*tops, *(child for top in tops for child in top.children), *self.hogs]

    def set_rate(self, rate):
        self._rate, self._owed = rate, 0.0

    def add_hog(self):
        self._hogs_wanted += 1

    def check(self):
        if self._sending.done():
            self._sending.result()

    def wait_for(self, runs):
        while (sent := self.sent) < runs:
            wait_for(lambda: self.check() or self.sent > sent, 300, what=f"more than {sent} runs to be sent")

    def finish(self):
        self._finishing.set()
        self._sending.result(timeout=300)

    async def _send(self):
        async with AsyncClient(self._settings) as client:
            waiting, ticked = [], time.monotonic()
            while not self._finishing.is_set():
                await asyncio.sleep(max(0, ticked + _TICK_SECONDS - time.monotonic()))
                now = time.monotonic()
                self._owed += (now - ticked) * self._rate
                count = int(min(self._owed, 1 + _CATCH_UP * self._rate * min(now - ticked, 1)))
                count = count if self.heads < self._most_heads() else 0
                self._owed, ticked = self._owed - count, now
                batch = [planned(number) for number in range(self.sent, self.sent + count)]
                hogs = [Planned("w0", f"hog{n}", "hog") for n in range(len(self.hogs), self._hogs_wanted)]
                fresh = [run for run in batch if run.workflow == "signalled"]
                # The first signal races its run's start, and is sent again beside the second.
                signals = [(run, 1) for run in fresh] + [(run, n) for run in waiting for n in (1, 2)]
                await self._surely(client, batch + hogs, signals)
                self.sent += count
                self.hogs += hogs
                waiting = fresh
            await self._surely(client, [], [(run, 2) for run in waiting])

    async def _surely(self, client, runs, signals):
        groups = defaultdict(list)
        for run in runs:
            groups[run.workspace, run.workflow].append(run)
        while not self._abandoned.is_set():
            starts = [
                client.start_many(name, [r.input for r in each], workspace=workspace, run_ids=[r.run_id for r in each])
                for (workspace, name), each in groups.items()
            ]
            mail = [client.run(r.run_id, workspace=r.workspace).signal("go", n, id=str(n)) for r, n in signals]
            outcomes = await asyncio.gather(*starts, *mail, return_exceptions=True)
            errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
            if not errors:
                return
            if unexpected := [error for error in errors if not isinstance(error, Unavailable)]:
                raise unexpected[0]
            self.resends += 1
            await asyncio.sleep(_TICK_SECONDS)
