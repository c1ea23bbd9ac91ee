"""Which faults come when. A seed fixes their order and victims, though not a real cluster's timing."""

import itertools
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.chaos.cluster import Stopped

# Rough seconds from the start of each to the next on its track. They only set the load's rate.
ON_REPLICAS = {"sigkill": 12, "sigstop": 19, "sigterm": 15, "add_and_remove_replica": 22, "exhaust_memory": 30}
ON_SERVICES = {"kill_broker": 24, "step_down": 6, "cut_connections": 6, "add_partitions": 4, "kill_primary": 16}
ALONE = {"sigkill_alone": 45, "mongodb_gone": 90, "kafka_gone": 95}
EVERY_KIND = len(ON_REPLICAS | ON_SERVICES | ALONE)
_PAUSE_SECONDS = 2

# A schedule is a list of stages. A stage is a list of tracks that run side by side, each a list of faults.
SHORT = [
    [["mongodb_gone"], ["kafka_gone"]],
    [
        ["sigkill", "sigstop", "add_and_remove_replica", "exhaust_memory"],
        ["cut_connections", "step_down", "add_partitions", "kill_broker"],
    ],
]


def plan(faults, seed):
    """Faults on replicas overlap those on services. A total outage overlaps nothing: it would stall a drain."""
    random = Random(seed)
    alone = ["sigkill_alone", "mongodb_gone", "kafka_gone"] + ["sigkill_alone"] * (faults // 50)
    rest = faults - len(alone)
    # One hog in every few rounds, since each goes on killing for minutes.
    later = itertools.cycle(["sigkill", "sigstop", "sigterm", "sigkill", "add_and_remove_replica"] * 3 + [*ON_REPLICAS])
    replicas = list(itertools.islice(itertools.chain(ON_REPLICAS, later), rest // 2))
    services = list(itertools.islice(itertools.cycle(ON_SERVICES), rest - rest // 2))
    random.shuffle(replicas)
    random.shuffle(services)
    stages = []
    for number, fault in enumerate(alone):
        stages += [[[fault]], [replicas[number :: len(alone)], services[number :: len(alone)]]]
    return stages


def seconds_of(stages):
    cost = ON_REPLICAS | ON_SERVICES | ALONE
    return sum(max(sum(cost[fault] for fault in track) for track in stage) for stage in stages)


class Injector:
    def __init__(self, cluster, faults, load, seed):
        self.done = []
        self.errors = []
        self._cluster, self._faults, self._load, self._seed = cluster, faults, load, seed
        self._began = time.time()

    def run(self, stages):
        for number, stage in enumerate(stages):
            with ThreadPoolExecutor(len(stage)) as threads:
                try:
                    seeds = [f"{self._seed}/{number}/{position}" for position in range(len(stage))]
                    list(threads.map(self._run_track, stage, seeds))
                except BaseException:
                    self._cluster.stopping.set()
                    raise

    def _run_track(self, track, seed):
        random = Random(seed)
        for fault in track:
            if self.errors:
                return
            began = time.time()
            try:
                self._load.check()
                details = getattr(self._faults, fault)(random) or {}
            except Stopped:
                raise
            except Exception:
                # A cluster that does not heal is a finding, and the checkers may say why.
                self.errors.append((fault, traceback.format_exc(limit=-3)))
                print(f"{fault} did not end well:\n{self.errors[-1][1]}", flush=True)
                return
            self.done.append({"fault": fault, "began": began, "ended": time.time(), **details})
            progress = f"{time.time() - self._began:5.0f} s {self._load.sent:8,} runs  fault {len(self.done):3}"
            print(f"{progress}  {fault} ({time.time() - began:.0f} s) {details or ''}", flush=True)
            self._cluster.sleep(_PAUSE_SECONDS)
