import re

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from headrace.fleet.runtime.metrics import Metrics

ATTEMPTS = [("pay", "ok", 0.0), ("pay", "ok", 0.005), ("pay", "error", 0.25), ('sh"ip', "timeout", 301.0)]


def lines_about_steps(registry):
    return sorted(
        line for line in generate_latest(registry).decode().splitlines() if re.search("headrace_step(s|_seconds)", line)
    )


def test_they_are_exposed_as_the_librarys_own_would_be():
    metrics, reference = Metrics(), CollectorRegistry()
    steps = Counter("headrace_steps", "Step attempts that ended", ("step", "outcome"), registry=reference)
    buckets = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
    times = Histogram(
        "headrace_step_seconds", "How long step attempts took", ("step",), registry=reference, buckets=buckets
    )
    for step, outcome, seconds in ATTEMPTS:
        metrics.steps.count(step, outcome, seconds)
        steps.labels(step, outcome).inc()
        times.labels(step).observe(seconds)
    assert lines_about_steps(metrics.registry) == lines_about_steps(reference)


def test_a_child_processs_steps_are_counted_once_in_its_parent():
    parent, child, reported = Metrics(), Metrics(), {}
    for attempt in ATTEMPTS:
        child.steps.count(*attempt)
        parent.add_counts(reported, reported := child.counts())
    assert parent.registry.get_sample_value("headrace_steps_total", {"step": "pay", "outcome": "ok"}) == 2
    assert parent.counts() == child.counts()
