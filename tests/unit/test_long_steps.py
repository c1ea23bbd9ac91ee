"""Checkpoints, heartbeats and suspending, on the kit."""

import asyncio
import base64
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import pytest
from pydantic import BaseModel, create_model

import headrace
from headrace import current_step
from headrace.model.payloads import with_types
from headrace.sdk.streams import decode_checkpoint
from headrace.sdk.values import shapes
from headrace.store.schema import RUNS
from headrace.testing import Kit
from tests.apps import streaming
from tests.apps.streaming import act, count, counting, kept, play
from tests.unit.test_streams import kit_of, one_call, pages, told


@pytest.fixture
def kit():
    with Kit(streaming.app, drain_seconds=1) as kit:
        yield kit


def test_each_call_gets_its_own_last_checkpoint(kit):
    calls = [[[["checkpoint", 0], ["checkpoint", name], ["fail"]], [["fail"]], []] for name in "ab"]
    run = kit.client.start(play, [calls, *one_call([])])
    assert run.result() == [[3, 3, "a"], [3, 3, "b"], [1, 1, None]]


class Stage(Enum):
    READING = 1


class Place(NamedTuple):
    page: int
    day: date


class Totals(BaseModel):
    sums: dict[str, Decimal]


class Cursor(msgspec.Struct):
    after: UUID


@dataclass
class Progress:
    stage: Stage
    place: Place
    more: Any = None


@pytest.mark.parametrize(
    "value",
    [
        {"at": datetime(2030, 1, 1, tzinfo=UTC), "seen": {1, 2}, "raw": b"\xff\x01"},
        Progress(Stage.READING, Place(3, date(2030, 1, 1)), [Totals(sums={"a": Decimal("1.10")})]),
        {Stage.READING: Cursor(UUID(int=7))},
        Stage.READING,
    ],
)
def test_a_checkpoint_keeps_its_types_across_owners(value):
    def resume():
        if (found := current_step().last_checkpoint) is None:
            current_step().checkpoint(value)
            raise headrace.RetryAfter(3600)
        return found == value

    with kit_of(resume) as kit:
        assert kit.client.start("main").result() == [True]


def test_a_checkpoint_that_no_longer_fits_its_class_fails_clearly_and_is_kept_for_a_retry(monkeypatch):
    def resume():
        if (found := current_step().last_checkpoint) is None:
            current_step().checkpoint(Totals(sums={}))
            monkeypatch.setitem(globals(), "Totals", create_model("Totals", currency=(str, ...)))
            raise headrace.RetryAfter(1)
        return found.sums

    with kit_of(resume) as kit:
        run = kit.client.start("main")
        with pytest.raises(headrace.RunFailed, match="no longer fits its class"):
            run.result()
        monkeypatch.undo()
        run.retry()
        assert run.result() == [{}]


def test_a_checkpoint_cannot_name_a_class_that_acts(tmp_path):
    shape = ["items", ["subprocess", "Popen"], [shapes.PLAIN] * 2]
    command = ["touch", str(tmp_path / "ran")]
    assert decode_checkpoint(with_types(msgspec.json.encode(command), shapes.pack(shape)), "act") == command


def test_large_checkpoints_do_not_pile_up(kit):
    script = [["checkpoint", letter * 100_000] for letter in "abcde"]
    run = kit.client.start(play, one_call([*script, ["fatal"]], []))
    assert len([page for page in pages(kit) if "checkpoints" in page]) == 1
    run.retry()
    assert run.result() == [[2, 1, "e" * 100_000]]
    assert not [page for page in pages(kit) if "checkpoints" in page]


def test_a_blocking_checkpoint_in_a_coroutine_names_the_remedy():
    async def mistaken():
        current_step().checkpoint(1)

    with kit_of(mistaken) as kit, pytest.raises(headrace.RunFailed, match="await acheckpoint"):
        kit.client.start("main").result()


def test_a_suspended_step_goes_on_in_the_next_worker_at_no_cost(kit):
    script = [["write", "out", "a"], ["checkpoint", 1], ["write", "out", "void"], ["suspend"]]
    run = kit.client.start(play, one_call(script, *[[["suspend"]]] * 4, [["write", "out", "b"]]))
    live = run.stream("out")
    seen = [next(live), next(live)]
    for _ in range(5):
        kit.skip(2)
        kit.deploy(streaming.app)
    assert run.result() == [[6, 1, 1]]
    assert (told(seen := [*seen, *live]), kept(seen)) == (["a", "void", "RESET", "b"], ["a", "b"])
    assert [(span.status, span.failures) for span in run.timeline() if span.kind != "queued"] == [("completed", [])]
    assert run.describe().delivery == 1


def test_a_step_that_outlasts_a_drain_is_counted_and_reset(kit):
    run = kit.client.start(play, one_call([["write", "out", "void"], ["sleep", 1000]], [["write", "out", "b"]]))
    kit.deploy(streaming.app)
    assert run.result() == [[2, 1, None]]
    assert told(run.stream("out")) == ["b"]


def test_suspend_with_no_drain_is_a_failed_attempt_and_so_cannot_loop():
    def eager():
        raise headrace.Suspend

    with kit_of(eager) as kit, pytest.raises(headrace.RunFailed, match="stopping is false"):
        kit.client.start("main").result()


def beating(pauses, **options):
    app = headrace.App()

    @app.step(retry=headrace.Retry(max_attempts=1), **options)
    async def work():
        for pause in pauses:
            await asyncio.sleep(pause)
            current_step().heartbeat()

    @app.workflow
    async def main(ctx, _=None):
        began = ctx.now()
        try:
            await ctx.step(work)
        except headrace.StepFailed as error:
            return [error.code, error.message, round((ctx.now() - began) / timedelta(seconds=1))]

    with Kit(app) as kit:
        return kit.client.start(main).result()


def test_only_silence_fails_a_step_with_a_heartbeat_timeout():
    assert beating([9] * 10, heartbeat_timeout=10) is None
    silent = ["STEP_TIMEOUT", "Step work sent no heartbeat for 10 s"]
    assert beating([11], heartbeat_timeout=10) == [*silent, 10]
    assert beating([9, 9, 100], heartbeat_timeout=10, timeout=60) == [*silent, 28]
    assert beating([9] * 10, heartbeat_timeout=10, timeout=60) == [
        "STEP_TIMEOUT",
        "Step work did not end within 60 s",
        60,
    ]


@pytest.mark.parametrize("value", [0, -1, "soon"])
def test_a_heartbeat_timeout_must_be_a_time(value):
    with pytest.raises((headrace.HeadraceError, TypeError, ValueError)):
        headrace.App().step(heartbeat_timeout=value)(print)


def test_a_step_that_timed_out_can_write_no_more():
    app = headrace.App()

    @app.step(heartbeat_timeout=5)
    async def stubborn():
        step = current_step()
        await step.stream("out").awrite(step.execution)
        if step.execution == 1:
            try:
                await asyncio.sleep(100)
            finally:
                with pytest.raises(headrace.Cancelled):
                    await step.acheckpoint("late")
                step.stream("out").write("late")
        return step.last_checkpoint

    @app.workflow
    async def main(ctx, _=None):
        return await ctx.step(stubborn)

    with Kit(app) as kit:
        run = kit.client.start(main)
        assert told(run.stream("out")) == [1, "RESET", 2]
        assert run.result() is None


def test_progress_shows_while_the_step_executes_and_all_is_encrypted():
    key = base64.b64encode(bytes(32)).decode()
    with Kit(streaming.app, encryption={"keys": [key]}) as kit:
        script = [["write", "out", "secret"], ["checkpoint", "secret"], ["progress", {"at": "secret"}], ["sleep", 60]]
        run = kit.client.start(play, one_call([*script, ["fail"]], []))
        for _ in range(4):
            kit.skip(1)
        assert run.describe().progress == {"act#1": {"at": "secret"}}
        assert [span.progress for span in run.timeline()] == [{"at": "secret"}]
        assert next(run.stream("out")).value == "secret"
        stored = repr([pages(kit), kit._world.server.find(RUNS, {})])
        assert all(name in stored for name in ("progress", "chunks", "checkpoints"))
        assert "secret" not in stored
        kit.deploy(streaming.app)
        assert run.result()[0][2] == "secret"
        assert run.describe().progress == {}


def test_a_direct_call_shows_what_the_step_wrote(kit):
    kit.next_call(last_checkpoint=9, execution=2)
    assert kit.call(count, 12, 0) == [2, 1]
    written = kit.written
    assert written.streams == {"numbers": [[9, 2], [10, 2], [11, 2]]}
    assert (written.closed, written.checkpoints, written.progress[-1]) == (["numbers"], [10], {"at": 11})
    kit.next_call(stopping=True)
    with pytest.raises(headrace.Suspend):
        kit.call(count, 12, 0)
    assert kit.call(act, [[["checkpoint", 1]]]) == [1, 1, None]


def test_a_stand_in_may_stream(kit):
    kit.replace(count, lambda *_: current_step().stream("numbers").write("canned"))
    assert told(kit.client.start(counting, [5, 0]).stream("numbers")) == ["canned"]
