"""Run one worker at half its top rate, and check that its memory, threads and file descriptors stay flat."""

import argparse
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import psutil
from pymongo import MongoClient

from headrace.stack.native import throwaway_stack
from tests.chaos import results
from tests.chaos.evidence import settle
from tests.chaos.load import APP, UNTHROTTLED, Load, heads_of
from tests.support.fleet import Fleet
from tests.support.services import named_services, scratch_settings
from tests.support.waiting import wait_for

# How far the end may lie above the beginning. Pools open a thread or a connection when a burst first needs one.
ALLOWED_GROWTH = {"memory_mb": 10, "threads": 3, "descriptors": 6}
_SAMPLES = 240
_BACKLOG_SECONDS = 4


def growth(samples):
    """Leaves out the first quarter, as warming up, and compares the medians of the second and the last."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: round(median(each[name] for each in late) - median(each[name] for each in early), 1)
        for name in ALLOWED_GROWTH
    }


def problems_of(samples):
    return [
        f"{name} grew by {grown:g}, and {ALLOWED_GROWTH[name]} is allowed"
        for name, grown in growth(samples).items()
        if grown > ALLOWED_GROWTH[name]
    ]


def finished(worker):
    """Runs that it has ended, not counting their children."""
    return worker.metric("headrace_runs_finished_total") * 100 / heads_of(100)


def sample(worker):
    main = psutil.Process(worker.pid)
    usage = dict.fromkeys(ALLOWED_GROWTH, 0)
    for process in (main, *main.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            usage["memory_mb"] += round(process.memory_info().rss / 2**20, 1)
            usage["threads"] += process.num_threads()
            usage["descriptors"] += process.num_fds()
    return usage


def top_rate(worker, load, seconds):
    """Keeps a backlog of a few seconds in front of the worker, and counts what it ends in the second half."""
    began, rate, marks = time.monotonic(), 100.0, []
    while (now := time.monotonic()) - began < seconds:
        marks.append((now, finished(worker)))
        (then, before), done = marks[max(0, len(marks) - 4)], marks[-1][1]
        rate = max(100.0, (done - before) / (now - then)) if now > then else rate
        load.set_rate(max(0.0, rate * _BACKLOG_SECONDS - (load.sent - done)))
        time.sleep(1)
    (then, before), (now, done) = marks[len(marks) // 2], marks[-1]
    load.set_rate(0)
    return (done - before) / (now - then)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--top-rate", type=float, help="runs a second; measured first if not given")
    parser.add_argument("--measure-seconds", type=float, default=40)
    parser.add_argument("--out", type=Path, help="a new directory for the report and the worker's log")
    options = parser.parse_args()
    if min(options.seconds, options.measure_seconds) < 8 or (options.top_rate is not None and options.top_rate <= 0):
        parser.error("times must be 8 s or more, and the rate above zero")
    return options


def main():
    options = parse()
    directory = results.new_directory(options.out, "soak")
    with ExitStack() as held:
        addresses = named_services() or held.enter_context(throwaway_stack()).addresses
        settings = held.enter_context(scratch_settings(addresses))
        database = held.enter_context(MongoClient(addresses.mongo_uri))[settings.mongo.database]
        fleet = held.enter_context(Fleet(settings, directory))
        usual = {"delivery__dead_after_seconds": 10, "delivery__retry_seconds": 5, "partitions": 10, **UNTHROTTLED}
        worker = fleet.start(APP, ready=False, env={"CHAOS_NO_LEDGER": 1}, **usual).wait_ready(300)
        load = held.enter_context(Load(settings, 0))
        top = options.top_rate or top_rate(worker, load, options.measure_seconds)
        print(f"The top rate is {top:.0f} runs a second; soaking at half for {options.seconds:g} s", flush=True)
        wait_for(lambda: load.sent - finished(worker) < top + 50, 600, what="the measuring's backlog", interval=1)
        load.set_rate(top / 2)
        samples, began, sent_before = [], time.monotonic(), load.sent
        while (elapsed := time.monotonic() - began) < options.seconds:
            load.check()
            samples.append(
                {"seconds": round(elapsed), **sample(worker), "backlog": round(load.sent - finished(worker))}
            )
            time.sleep(max(0.5, options.seconds / _SAMPLES))
        rate = (load.sent - sent_before) / elapsed
        load.finish()
        settle(database, load)
        problems = problems_of(samples)
        if (completed := database.runs.count_documents({"status": "COMPLETED"})) != load.heads:
            problems.append(f"{completed:,} of {load.heads:,} runs completed")
        if rate < 0.9 * top / 2 or samples[-1]["backlog"] > 10 * top / 2:
            problems.append(f"it did not keep up: {rate:.0f} runs a second, and {samples[-1]['backlog']:,} behind")
    report = {
        "passed": not problems,
        "problems": problems,
        "seconds": options.seconds,
        "top_rate": round(top),
        "rate": round(rate),
        "runs": load.sent - sent_before,
        "growth": growth(samples),
        "allowed_growth": ALLOWED_GROWTH,
        "machine": results.machine(),
        "samples": samples,
    }
    results.save(directory / "report.json", report)
    print(f"{report['runs']:,} runs at {rate:.0f} a second; growth: {report['growth']}")
    print(*(problems or ["Flat."]), f"Saved in {directory}", sep="\n")
    return not problems


if __name__ == "__main__":
    results.run_command(main)
