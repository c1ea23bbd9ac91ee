"""A worker's metrics. Labels come from the app's code and from fixed lists, never from messages."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
Counts = dict[tuple[str, tuple[tuple[str, str], ...]], float]


class StepMetrics(Collector):
    """Counts and times step attempts. Only the event loop writes to it, so it skips the library's slow locks."""

    def __init__(self) -> None:
        self.outcomes: defaultdict[tuple[str, str], float] = defaultdict(float)
        # Per step: a count for each bucket, then the sum.
        self._seconds: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * (len(_SECONDS) + 2))

    def count(self, step: str, outcome: str, seconds: float) -> None:
        self.outcomes[step, outcome] += 1
        tally = self._seconds[step]
        tally[bisect_left(_SECONDS, seconds)] += 1
        tally[-1] += seconds

    def collect(self) -> Iterator[Metric]:
        steps = CounterMetricFamily("headrace_steps", "Step attempts that ended", labels=("step", "outcome"))
        for labels, count in self.outcomes.copy().items():
            steps.add_metric(labels, count)
        yield steps
        times = HistogramMetricFamily("headrace_step_seconds", "How long step attempts took", labels=("step",))
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        for step, (*counts, total) in self._seconds.copy().items():
            times.add_metric((step,), list(zip(bounds, accumulate(counts), strict=True)), total)
        yield times


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._counters: dict[str, Counter] = {}
        ProcessCollector(namespace="headrace", registry=self.registry)
        counter, gauge = self.counter, self.gauge
        self.messages = counter("messages", "Records handled", "lane")
        self.lost = counter("messages_lost", "Unread records that Kafka deleted", "lane")
        self.dead_letters = counter("dead_letters", "Dead letters written", "code")
        self.erased = counter("messages_erased", "Records dropped because their workspace was erased")
        self.accepted = counter("runs_accepted", "New top-level runs stored", "lane")
        self.finished = counter("runs_finished", "Runs that ended", "workflow", "status")
        self.throttled = counter("runs_throttled", "New runs held (soft) or failed (hard)", "limit")
        self.redirected = counter("runs_redirected", "New runs sent to the Router lane", "reason")
        self.released = counter("runs_released", "Held runs let go")
        self.recovered = counter("runs_recovered", "Runs taken back from dead workers")
        self.parked = counter("runs_parked", "Runs parked for missing or unfitting code")
        self.fenced = counter("runs_fenced", "Runs dropped because another worker has them")
        self.resumes = counter("resumes_sent", "Resumes that Kafka acknowledged", "lane")
        self.handovers = counter("runs_taken_directly", "Runs that a worker took with no resume", "kind")
        self.steps = StepMetrics()
        self.registry.register(self.steps)
        self.limit_pauses = counter("step_limit_pauses", "Times that a RetryAfter paused a limit on steps", "limit")
        self.abandoned = counter("threads_abandoned", "Threads replaced while their step would not return", "lane")
        self.loop_blocked = counter("loop_blocked", "Times that code blocked the event loop")
        self.quarantine_deaths = counter("quarantine_deaths", "Quarantine processes that died")
        self.commit_seconds = self.histogram("commit_seconds", "How long journal commits took")
        self.partitions = gauge("lane_partitions", "Partitions assigned", "lane")
        self.threads = gauge("lane_threads", "Step threads allowed", "lane")
        self.busy_threads = gauge("lane_busy_threads", "Step threads at work", "lane")
        self.blocked_threads = gauge("lane_blocked_threads", "Replaced threads that have not returned", "lane")
        self.async_steps = gauge("lane_async_steps", "async def steps at work", "lane")
        self.run_bytes = gauge("run_bytes", "Inputs, journals and mail that count against max_in_flight_mb")
        self.isolated = counter("runs_isolated", "Runs sent to quarantine because their code held the event loop")
        self.restarts = counter("restarts", "Times that a lane or chore failed and was started again", "part")
        self.in_flight = gauge("lane_runs", "Runs that have a slot", "lane")
        self.staying = gauge("lane_staying_runs", "Runs in memory for a short wait, with no slot", "lane")
        self.slots = gauge("lane_slots", "Runs allowed; below max_in_flight while MongoDB is slow", "lane")
        # `labels` takes a lock and builds a tuple, which shows at thousands of runs a second.
        self.run_finished = cache(self.finished.labels)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        made = Counter(name, meaning, labels, namespace="headrace", registry=self.registry)
        self._counters[f"headrace_{name}_total"] = made
        return made

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="headrace", registry=self.registry)

    def histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, namespace="headrace", registry=self.registry, buckets=_SECONDS)

    def counts(self) -> Counts:
        families = [family for counter in self._counters.values() for family in counter.collect()]
        families.append(next(self.steps.collect()))
        return {(each.name, tuple(each.labels.items())): each.value for family in families for each in family.samples}

    def add_counts(self, before: Counts, after: Counts) -> None:
        """Count here what a child process counted between two reports."""
        for (name, labels), value in after.items():
            more = value - before.get((name, labels), 0)
            if name == "headrace_steps_total":
                (_, step), (_, outcome) = labels
                self.steps.outcomes[step, outcome] += more
            else:
                counter = self._counters[name]
                (counter.labels(**dict(labels)) if labels else counter).inc(more)
