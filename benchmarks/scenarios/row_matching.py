"""One worker drains row events against 1,000 triggers, 1% of the events matching, and runs the matches."""

from argparse import ArgumentParser

from benchmarks.processes import Meter, frozen
from benchmarks.results import Results
from benchmarks.scenarios._rows_app import APP, KIND_VARIABLE, WORKSHEETS
from benchmarks.scenarios._rows_load import MATCH_EVERY, RowProducer, wait_for_matches
from benchmarks.services import Services, namespace, services, worker

TARGET_PER_SECOND = 20_000
# The worker is frozen while a round is sent, which must end before its group sessions do.
_ROUND = 100_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--events", type=int, default=300_000, help="how many, for each kind of trigger")


def run(results: Results, events: int) -> None:
    with services() as on:
        for kind in WORKSHEETS:
            seconds, cpu_seconds = _drain(on, kind, events)
            rate, cpu_us = events / seconds, cpu_seconds / events * 1e6
            print(
                f"row matching by {kind}: {rate:,.0f} events a second (target {TARGET_PER_SECOND:,}); "
                f"{cpu_us:.1f} us of the worker's CPU an event"
            )
            results.save(**{kind: {"events": events, "events_per_second": rate, "worker_cpu_us_per_event": cpu_us}})


def _drain(on: Services, kind: str, events: int) -> tuple[float, float]:
    def worksheet_of(number: int) -> str:
        return f"sheet-{(number + number // MATCH_EVERY) % WORKSHEETS[kind]}"

    # Rows are still counted toward a flood, but the speed at which the backlog is made must not be one.
    environment = {KIND_VARIABLE: kind, "HEADRACE_WORKSHEETS__FLOOD": "1000000/s"}
    seconds = cpu_seconds = 0.0
    with namespace(on) as space, worker(APP, space, environment=environment) as child:
        producer = RowProducer(space)
        producer.send([0], worksheet_of)
        wait_for_matches(space, 1)
        for first in range(1, events + 1, _ROUND):
            numbers = range(first, min(first + _ROUND, events + 1))
            meter = Meter({"worker": [child.pid]})
            with frozen([child.pid]):
                producer.send(numbers, worksheet_of)
                meter.__enter__()
            wait_for_matches(space, numbers.stop)
            meter.__exit__()
            seconds, cpu_seconds = seconds + meter.seconds, cpu_seconds + meter.cpu_seconds["worker"]
    return seconds, cpu_seconds
