"""Streams and long steps on real workers, which are killed, frozen and drained, and through the command."""

import json
import subprocess
from itertools import islice

import pytest

from tests.apps.streaming import counting, flooding, kept, play
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, SHORT_SESSION, Rig
from tests.support import wait_for
from tests.support.processes import HEADRACE, environment

APP = "tests.apps.streaming:app"
TOTAL = 150


@pytest.fixture(scope="module")
def shared(module_fleet):
    with Rig(module_fleet) as made:
        made.worker(app=APP, **NO_DEATHS)
        yield made


def begin_counting(run):
    """A live reader, and what it has read: more than the first checkpoints, and some that no checkpoint keeps."""
    live = run.stream("numbers", timeout=PATIENCE)
    return live, list(islice(live, 23))


def check_numbers(run, chunks):
    """Returns the execution that wrote each number."""
    values = kept(chunks)
    assert [number for number, _ in values] == list(range(TOTAL))
    assert [chunk.value for chunk in run.stream("numbers")] == values
    return [execution for _, execution in values]


def test_threads_that_outrun_the_store_lose_nothing_and_keep_their_order(shared):
    run = shared.client.start(flooding, [4, 2000, 1000])
    values = [chunk.value for chunk in run.stream("flood", timeout=PATIENCE)]
    for thread in range(4):
        assert [number for each, number, _ in values if each == thread] == list(range(2000))
    assert shared.database.streams.count_documents({"_id": {"$regex": run.id}}) < len(values) / 10


def test_the_command_prints_a_stream_and_names_mistakes(shared, module_cli):
    script = [["write", "out", "Hel", "lo\x1b", {"n": 1}], ["write", "other", 1]]
    shared.client.start(play, [[[script]]], run_id="told").result(PATIENCE)
    assert module_cli("runs", "stream", "told").stdout == "out\nother\n"
    assert module_cli("runs", "stream", "told", "out").stdout == 'Hello\x1b\n{"n":1}\n'
    lines = module_cli("runs", "stream", "told", "out", "--json", "--after", "0000000000-00000").stdout.splitlines()
    assert [json.loads(line)["value"] for line in lines] == ["lo\x1b", {"n": 1}]
    for arguments, cause in (
        (["told", "uot"], "has no stream uot. Its streams: out, other"),
        (["tlod", "out", "--timeout", "0.1s"], "has no run tlod yet"),
    ):
        refused = module_cli("runs", "stream", *arguments, check=False)
        assert (refused.returncode, cause in refused.stderr) == (1, True), refused


@pytest.mark.slow
def test_the_command_shows_progress_and_fails_if_a_pipe_got_voided_chunks(shared, module_cli):
    first = [["write", "out", "void"], ["progress", {"page": 7}], ["gate", "fail"], ["fail"]]
    run = shared.client.start(play, [[[first, [["write", "out", "kept"]]]]])
    command = [*HEADRACE, "runs", "stream", run.id, "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(shared.settings), **pipes) as reading:
        try:
            assert reading.stdout.read(4) == b"void"
            wait_for(lambda: run.describe().progress)
            assert 'act#1 {"page":7}' in module_cli("runs", "show", run.id).stdout
        finally:
            shared.ledger.open_gate("fail")
        rest, said = reading.communicate(timeout=PATIENCE)
    assert (rest, reading.returncode, b"holds voided chunks" in said) == (b"kept", 1, True)
    assert module_cli("runs", "stream", run.id, "out").stdout == "kept"


@pytest.mark.slow
def test_a_killed_workers_step_goes_on_from_its_checkpoint(rig):
    first = rig.worker(app=APP)
    live, chunks = begin_counting(run := rig.client.start(counting, [TOTAL, 0.02]))
    first.kill()
    rig.worker(app=APP)
    executions = check_numbers(run, [*chunks, *live])
    assert executions == sorted(executions)
    assert executions.count(1) in range(20, TOTAL, 10)
    assert run.result(PATIENCE) == [2, 1]


@pytest.mark.slow
def test_a_thawed_workers_chunks_reach_no_one(rig):
    options = {"app": APP, "kafka__options": {**SHORT_SESSION, "max.poll.interval.ms": 6000}}
    stale = rig.worker(**options)
    live, chunks = begin_counting(run := rig.client.start(counting, [TOTAL, 0.03]))
    stale.freeze()
    rig.worker(**options)
    while chunks[-1].reset or chunks[-1].value[1] == 1:
        chunks.append(next(live))
    stale.thaw()
    wait_for(lambda: stale.metric("headrace_runs_fenced_total") == 1)
    later = list(live)
    assert {chunk.value[1] for chunk in later} == {2}
    check_numbers(run, chunks + later)
    assert run.result(PATIENCE) == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("delivery", [1, 3], ids=["on a worker", "in quarantine"])
def test_a_drain_moves_a_step_with_no_reset_and_at_no_cost(rig, delivery):
    first = rig.worker(app=APP, drain_seconds=600, **NO_DEATHS)
    live, chunks = begin_counting(run := rig.deliver("counting", "moved", delivery, f"[{TOTAL}, 0.02]"))
    began = chunks[0].value[1]
    assert first.terminate() == 0
    assert len(rig.events("step.suspended")) == 1
    assert run.describe().delivery <= delivery
    rig.worker(app=APP, **NO_DEATHS)
    chunks += live
    assert not any(chunk.reset for chunk in chunks)
    assert set(check_numbers(run, chunks)) == {began, began + 1}
    assert run.result(PATIENCE) == [began + 1, 1]


@pytest.mark.slow
def test_writers_are_held_back_while_mongodb_is_away_and_that_is_not_silence(rig, mongo_proxy):
    worker = rig.worker(app=APP, mongo__uri=mongo_proxy.settings.mongo.uri, **NO_DEATHS)
    run = rig.client.start("pouring")
    rig.ledger.wait("opened")
    mongo_proxy.cut()
    rig.ledger.open_gate("pour")
    # Its watcher has seen it make no headway for twice its heartbeat timeout.
    assert 9 <= rig.ledger.wait("held")[0]["written"] <= 11
    mongo_proxy.restore()
    assert [chunk.value[0] for chunk in run.stream("out", timeout=PATIENCE)] == list(range(50))
    assert run.result(PATIENCE) == 1
    assert not worker.events("step.timed_out")


@pytest.mark.parametrize("delivery", [1, pytest.param(3, marks=pytest.mark.slow)], ids=["on a worker", "in quarantine"])
def test_a_step_reads_what_a_later_step_of_its_run_writes(shared, delivery):
    assert shared.deliver("piping", f"piping-{delivery}", delivery).result(PATIENCE) == ["kept"]


def test_a_thread_that_went_silent_is_failed_and_can_write_no_more(shared):
    run = shared.client.start("dozing")
    assert kept(run.stream("out", timeout=PATIENCE)) == ["in time"]
    assert shared.ledger.count("refused") == 3
    assert "sent no heartbeat for 1 s" in run.timeline()[-1].failures[0].error.message
