"""Streams, on the kit."""

import asyncio
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from msgspec import Raw

import headrace
from headrace import current_step
from headrace.cli import run_stream
from headrace.model.streams import Chunk
from headrace.store.schema import STREAMS
from headrace.testing import Kit
from headrace.testing.virtual_loop import Stalled
from tests.apps import streaming
from tests.apps.streaming import kept, play, rounds


@pytest.fixture
def kit():
    with Kit(streaming.app) as kit:
        yield kit


def one_call(*scripts):
    return [[list(scripts)]]


def told(chunks):
    return ["RESET" if chunk.reset else chunk.value for chunk in chunks]


def pages(kit):
    return kit._world.server.find(STREAMS, {})


def kit_of(*steps, **options):
    """A kit whose workflow `main` calls these steps in turn."""
    app = headrace.App()

    @app.workflow
    async def main(ctx, _=None):
        return [await ctx.step(step) for step in steps]

    return Kit(app, **options)


def test_values_come_back_in_order_and_a_reader_resumes_after_any_of_them():
    values = ["a", {"n": [1, None]}, b"\xff\x01\x00", None, b"", "line\nbreak", 2.5]

    def write():
        for value in values:
            current_step().stream("out").write(value)

    with kit_of(write) as kit:
        run = kit.client.start("main")
        chunks = list(run.stream("out"))
        assert told(chunks) == values
        assert {chunk.call for chunk in chunks} == {"write#1"}
        for place, chunk in enumerate(chunks):
            assert list(run.stream("out", after=chunk.id)) == chunks[place + 1 :]
        assert (run.streams(), list(run.stream("other"))) == (["out"], [])


def test_a_reader_may_begin_before_its_run(kit):
    chunks = kit.client.run("late").stream("out", timeout=5)
    with pytest.raises(TimeoutError, match="no chunk for 5 s"):
        next(chunks)
    kit.client.start(play, one_call([["write", "out", 1]]), run_id="late")
    assert told(chunks) == [1]


def test_a_reader_that_would_wait_for_ever_is_told(kit):
    with pytest.raises(Stalled):
        list(kit.client.start(play, ["never"]).stream("out"))


def test_a_retry_resets_a_live_reader_and_a_later_one_sees_nothing_of_it(kit):
    first = [["write", "out", "a", "b"], ["sleep", 1], ["fail"]]
    run = kit.client.start(play, one_call(first, [["write", "out", "c"]]))
    live = list(run.stream("out"))
    assert (told(live), kept(live)) == (["a", "b", "RESET", "c"], ["c"])
    assert told(run.stream("out")) == ["c"]
    assert told(run.stream("out", after=live[0].id)) == ["RESET", "c"]
    assert told(run.stream("out", after=live[2].id)) == ["c"]


def test_the_reset_comes_though_the_next_execution_writes_nothing(kit):
    run = kit.client.start(play, one_call([["write", "out", "a"], ["sleep", 1], ["fail"]], []))
    assert told(run.stream("out")) == ["a", "RESET"]
    assert told(run.stream("out")) == []


def test_a_reset_leaves_other_calls_and_what_came_before_a_checkpoint(kit):
    failing = [["write", "out", "a1"], ["checkpoint", 1], ["sleep", 2], ["write", "out", "a2"], ["sleep", 2], ["fail"]]
    other = [["sleep", 1], ["write", "out", "b1"], ["sleep", 2], ["write", "out", "b2"]]
    run = kit.client.start(play, [[[failing, [["write", "out", "a3"]]], [other]]])
    live = list(run.stream("out"))
    assert told(live) == ["a1", "b1", "a2", "b2", "RESET", "a3"]
    assert kept(live) == told(run.stream("out")) == ["a1", "b1", "b2", "a3"]


def test_a_long_voided_stretch_is_left_out_page_by_page():
    def write():
        out = current_step().stream("out")
        for _ in range(30_000 if current_step().attempt == 1 else 1):
            out.write(current_step().attempt)
        assert current_step().attempt > 1

    with kit_of(write) as kit:
        run = kit.client.start("main")
        run.result()
        assert len(pages(kit)) > 6
        assert told(run.stream("out")) == [2]


def test_a_failed_calls_chunks_stay_until_an_operator_retries_it(kit):
    run = kit.client.start(
        play, one_call([["write", "out", "a"], ["close", "out"], ["fatal"]], [["write", "out", "b"]])
    )
    [chunk] = run.stream("out")
    run.retry()
    assert run.result() == [[2, 1, None]]
    assert told(run.stream("out", after=chunk.id)) == ["RESET", "b"]
    assert told(run.stream("out")) == ["b"]


def test_a_cancelled_run_ends_its_streams_and_keeps_their_chunks(kit):
    run = kit.client.start(play, one_call([["write", "out", "a"], ["sleep", 1000]]))
    run.cancel()
    assert told(run.stream("out")) == ["a"]
    assert run.describe().status == "CANCELLED"


def test_a_close_ends_the_stream_once_its_result_is_recorded_and_no_sooner(kit):
    first = [["write", "out", "a"], ["close", "out"], ["sleep", 5], ["fail"]]
    run = kit.client.start(play, [*one_call(first, [["write", "out", "b"], ["close", "out"], ["sleep", 5]]), "go"])
    began = kit.now
    live = list(run.stream("out"))
    assert told(live) == ["a", "RESET", "b"]
    assert kit.now - began >= timedelta(seconds=10)
    assert told(run.stream("out", after=live[-1].id)) == []
    assert not run.describe().status.finished


@pytest.mark.parametrize(
    ("before", "ends"), [([["close", "out"], ["checkpoint", 1]], True), ([["close", "out"]], False)]
)
def test_only_a_close_before_a_checkpoint_outlives_its_execution(kit, before, ends):
    run = kit.client.start(play, [*one_call([*before, ["fail"]], []), "go"])
    if ends:
        assert list(run.stream("out", timeout=60)) == []
    else:
        with pytest.raises(TimeoutError):
            list(run.stream("out", timeout=60))


def test_a_close_waits_for_the_other_calls_that_have_the_stream_open(kit):
    closer = [["write", "out", "a"], ["close", "out"], ["sleep", 1]]
    slow = [[["write", "out", "void"], ["sleep", 5], ["fail"]], [["write", "out", "b"]]]
    run = kit.client.start(play, [[[closer], slow], "go"])
    assert kept(run.stream("out")) == ["a", "b"]


@pytest.mark.parametrize("between", [[], ["go"]])
def test_a_closed_stream_takes_no_more_chunks(kit, between):
    stages = [*one_call([["write", "out", "a"], ["close", "out"]]), *between, *one_call([["write", "out", "b"]])]
    run = kit.client.start(play, stages)
    run.signal("go")
    with pytest.raises(headrace.RunFailed, match="the stream out is closed"):
        run.result()
    assert told(run.stream("out")) == ["a"]


def test_a_reset_in_one_generation_leaves_the_same_call_of_another(kit):
    run = kit.client.start(rounds, [3, 10])
    assert kept(run.stream("out")) == told(run.stream("out")) == [3, 2, 1]


def test_old_generations_chunks_pass_their_retention_while_the_run_goes_on():
    with Kit(streaming.app, retention_days=7.5) as kit:
        run = kit.client.start(rounds, [20, 86_400])
        first = next(chunk for chunk in run.stream("out") if chunk.value == 20)
        kit.skip(timedelta(days=10.5))
        chunks = run.stream("out", timeout=1)
        assert next(chunks).value in (17, 18)
        with pytest.raises(headrace.RunFailed, match="passed its retention"):
            next(run.stream("out", after=first.id))


def test_a_fork_has_only_the_chunks_of_the_steps_that_it_executes(kit):
    run = kit.client.start(play, [*one_call([["write", "out", "a"]]), *one_call([["write", "out", "b"]])])
    run.result()
    assert told(run.fork("act#2").stream("out")) == ["b"]
    assert told(run.stream("out")) == ["a", "b"]


def test_steps_read_each_others_streams_as_they_are_written():
    app = headrace.App()

    @app.step
    async def double(source, target):
        step = current_step()
        async for chunk in kit.async_client.run(step.run_id).stream(source):
            await step.stream(target).awrite(chunk.value * 2)
        step.stream(target).close()

    @app.workflow
    async def pipeline(ctx, _=None):
        script = [["write", "a", 1], ["sleep", 3600], ["write", "a", 2], ["close", "a"]]
        await ctx.all(ctx.step(double, "b", "c"), ctx.step(double, "a", "b"), ctx.step(streaming.act, [script]))

    # The readers begin first, and outnumber the slots.
    with Kit(app, max_in_flight=1) as kit:
        assert told(kit.client.start(pipeline).stream("c")) == [4, 8]


def test_an_async_test_reads_through_the_async_client(kit):
    async def read():
        run = await kit.async_client.start(play, one_call([["write", "out", 1, 2]]))
        return [chunk.value async for chunk in run.stream("out")], await run.streams()

    assert asyncio.run(read()) == ([1, 2], ["out"])


@pytest.mark.parametrize(
    ("name", "after", "cause"),
    [
        ("", None, "name must be text"),
        ("x" * 300, None, "limit is 256"),
        ("out", "7", "must be the id of a chunk"),
        ("out", 7, "must be the id of a chunk"),
        ("out", "0000000099-00000", "no such chunk"),
    ],
)
def test_a_bad_name_or_id_is_refused(kit, name, after, cause):
    run = kit.client.start(play, one_call([["write", "out", 1]]))
    with pytest.raises(headrace.BadInput, match=cause):
        list(run.stream(name, after=after))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda step: step.stream("out").write(object()), "cannot be stored as JSON"),
        (lambda step: step.stream("out").write(float("nan")), "NaN"),
        (lambda step: step.stream("out").write("\ud800"), "cannot be stored as JSON"),
        (lambda step: step.stream("out").write("x" * 900_001), "limit is 900 KB"),
        (lambda step: step.stream("out").write(b"x" * 900_001), "limit is 900 KB"),
        (lambda step: step.stream(None), "name must be text"),
        (lambda step: step.stream(["out"]), "name must be text"),
        (lambda step: [step.stream(str(each)) for each in range(101)], "100 streams"),
        (lambda step: step.checkpoint("x" * 900_001), "limit is 900 KB"),
        (lambda step: step.heartbeat(progress="x" * 4001), "limit is 4 KB"),
        (lambda step: step.stream("out").close() or step.stream("out").write(1), "is closed"),
    ],
)
def test_a_steps_mistake_is_named_on_a_worker_and_in_a_direct_call(mistake, cause):
    def err():
        mistake(current_step())

    with kit_of(err) as kit:
        run = kit.client.start("main")
        with pytest.raises(headrace.RunFailed, match=cause):
            run.result()
        assert list(run.stream("out")) == []
        with pytest.raises(headrace.HeadraceError, match=cause):
            kit.call(err)


def test_a_writer_is_of_no_use_after_its_step():
    writers = []

    def keep():
        writers.append(current_step().stream("out"))

    def use():
        writers[0].write(1)

    with kit_of(keep, use) as kit, pytest.raises(headrace.RunFailed, match="the step has returned"):
        kit.client.start("main").result()


def test_names_are_only_text(kit):
    names = ["a/b", "$x.y", "opens", "ends out", "é \n"]
    run = kit.client.start(play, one_call([["write", name, name] for name in names]))
    assert [told(run.stream(name)) for name in names] == [[name] for name in names]
    assert run.streams() == names


@pytest.mark.parametrize("removal", ["delete", "retention", "erase"])
def test_chunks_and_checkpoints_are_removed_with_their_run(kit, removal):
    run = kit.client.start(play, one_call([["write", "out", 1], ["checkpoint", 2]]), workspace="acme")
    assert told(run.stream("out")) == [1]
    if removal == "delete":
        run.delete()
    elif removal == "erase":
        kit.client.workspaces.erase("acme")
    else:
        kit.skip(timedelta(days=40))
    assert (pages(kit), run.streams()) == ([], [])
    assert removal == "retention" or list(run.stream("out")) == []


def test_a_reader_is_told_if_its_run_is_deleted_before_it_has_read_all(kit):
    run = kit.client.start(play, one_call([["write", "out", 1], ["sleep", 1], ["write", "out", 2]]))
    run.result()
    chunks = run.stream("out")
    next(chunks)
    run.delete()
    kit.skip(10)
    with pytest.raises(headrace.RunFailed, match="has been deleted"):
        next(chunks)


def test_a_with_block_closes_its_stream_unless_it_raises():
    async def tell():
        step = current_step()
        with suppress(KeyError), step.stream("first") as out:
            out.write("a")
            raise KeyError
        with step.stream("first") as out:
            out.write("b")
        async with step.stream("second") as out:
            await out.awrite("c")

    with kit_of(tell) as kit:
        run = kit.client.start("main")
        assert [told(run.stream(name)) for name in ("first", "second")] == [["a", "b"], ["c"]]
        run.result()
        assert sorted(name for page in pages(kit) for name in page.get("closes", ())) == ["first", "second"]
        kit.call(tell)
        assert kit.written.closed == ["first", "second"]


def test_a_run_that_writes_nothing_never_touches_the_log(kit, monkeypatch):
    touched = []
    database = kit._world._worker.executor.store.database
    around = database.around
    monkeypatch.setattr(database, "around", lambda operation: touched.append(operation.target) or around(operation))
    run = kit.client.start(play, [*one_call([["fail"]], []), "go", *one_call([])])
    kit.signal(run.id, "go", after=10)
    assert run.result() == [[2, 2, None], [1, 1, None]]
    kit.skip(timedelta(days=40))
    assert run.describe().status == "UNKNOWN"
    assert "journal" in touched
    assert STREAMS not in touched


def test_a_terminal_gets_chunks_as_text_and_never_as_controls(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    values = [Raw(b'"a\\u001b[2J\\nb"'), b"\xff\x07", Raw(b"[1]"), Raw(b'"c"')]
    chunks = [Chunk(str(place), value, "act#1") for place, value in enumerate(values)]
    run_stream._print_values(iter([chunks, [Chunk("9", None, "act#1", True, "0")]]))
    printed = capsys.readouterr()
    assert printed.out == "a\\x1b[2J\nb\\xff\\x07\n[1]\nc\n"
    assert "act#1 is executing again" in printed.err
