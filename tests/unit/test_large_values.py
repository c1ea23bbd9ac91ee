"""Values that are stored apart, on the kit."""

import json
from datetime import date, timedelta
from typing import Annotated, Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.model import payloads
from headrace.model.records import Outgoing, SendFailure
from headrace.sdk.codec import Codec
from headrace.store import schema
from headrace.testing import Kit
from tests.apps import documents as apps
from tests.apps.documents import Document, digest
from tests.support.personal import documents_in, holding, new_key, records_in

TEXT = "Zq7marker é " * 250_000
DOCUMENT = Document(TEXT, date(2020, 2, 29))
DAYS = timedelta(days=1)


@pytest.fixture
def kit():
    with Kit(apps.app) as kit:
        yield kit


def stored_bytes(kit, run_id=""):
    parts = (each for name, each in documents_in(kit) if name == schema.VALUES)
    return sum(len(each["data"]) for each in parts if each["_id"].startswith(f"default/{run_id}"))


def let_days_pass(kit, days):
    """The kit does its chores once for each skip."""
    for _ in range(days):
        kit.skip(DAYS)
        kit.skip(60)


def lose_values(kit):
    kit._world.call(kit._connection.store.database.delete(schema.VALUES, [{}]))


def fail_sends(kit, monkeypatch, **how):
    async def send(records, **_):
        return [SendFailure("no", **how) for _ in records]

    monkeypatch.setattr(kit._connection.broker, "send", send)


def test_a_document_that_is_input_result_and_every_steps_result_is_stored_once_and_nowhere_else(kit):
    run = kit.client.start(apps.keep, DOCUMENT, run_id="r")
    kit.client.start(apps.keep, DOCUMENT, run_id="r")
    assert run.result() == DOCUMENT == run.describe().input
    size = len(payloads.encode(DOCUMENT, "", large=True))
    assert stored_bytes(kit) == size
    assert max(len(repr(each)) for name, each in documents_in(kit) if name != schema.VALUES) < 5000
    assert max(len(each.value) for each in records_in(kit)) < 1000
    assert run.timeline()[0].result == f"(a large value of {size:,} bytes)"


@pytest.mark.parametrize("size", [899_000, 899_950, 900_000, 900_001, 1_000_000, 2_000_000, 32_000_000])
def test_every_size_up_to_the_limit_comes_back(size):
    with Kit(apps.app, check_replays=False) as kit:
        assert kit.client.start(apps.echo, "x" * (size - 2)).result() == "x" * (size - 2)


def test_past_the_limit_is_refused_and_nothing_is_stored(kit):
    too_large = "x" * 31_999_999
    for send in (lambda: kit.client.start(apps.echo, too_large), lambda: kit.client.run("r").signal("s", too_large)):
        with pytest.raises(headrace.BadInput, match=r"LIMIT_EXCEEDED.*32,000,001 bytes.*32 MB"):
            send()
    with pytest.raises(headrace.RunFailed, match=r"LIMIT_EXCEEDED.*32 MB"):
        kit.client.start(apps.produce, 31_999_999).result()
    assert stored_bytes(kit) == 0


def test_what_is_never_stored_apart_keeps_its_limit(kit):
    run = kit.client.start(apps.Shelf)
    with pytest.raises(headrace.BadInput, match="900 KB"):
        run.query("everything", TEXT)
    with pytest.raises(headrace.RunFailed, match="900 KB"):
        run.query("everything")
    with pytest.raises(headrace.BadInput, match="900 KB"):
        headrace.Every(60, input=TEXT)


def test_large_signals_keep_their_order_among_small_ones_before_and_after_the_start(kit):
    payloads = [("a", TEXT), ("b", "small"), ("b", TEXT + "1"), ("a", "small"), ("a", TEXT + "2"), ("c", TEXT + "3")]
    run = kit.client.run("r")
    for name, payload in payloads[:3]:
        run.signal(name, payload)
    kit.client.start(apps.listen, list("cbbaaa"), run_id="r")
    kit.skip(60)
    for name, payload in payloads[3:]:
        run.signal(name, payload)
    assert run.result() == [digest(payloads[index][1]) for index in (5, 1, 2, 0, 3, 4)]


def test_a_cancel_passes_large_signals(kit):
    run = kit.client.start(apps.listen, ["other"])
    for number in range(3):
        run.signal("unwanted", f"{TEXT}{number}")
    run.cancel()
    with pytest.raises(headrace.RunFailed, match="CANCELLED"):
        run.result()
    assert [each.code for each in kit.dead_letters] == ["RUN_FINISHED"] * 3


def test_a_signal_from_a_run_outlives_its_sender(kit):
    sender = kit.client.start(apps.tell, "listener")
    sender.result()
    sender.delete()
    assert kit.client.start(apps.listen, ["text"], run_id="listener").result() == [digest("t" * 1_000_000)]


def test_children_take_and_give_large_values_and_all_go_with_the_parent(kit):
    texts = [TEXT + "1", "small", TEXT + "2", TEXT + "3"]
    run = kit.client.start(apps.delegate, texts)
    assert run.result() == list(map(digest, texts))
    assert run.delete() == 5
    assert stored_bytes(kit) == 0


def test_a_continuation_takes_a_large_input(kit):
    assert kit.client.start(apps.repeat, TEXT).result() == digest(TEXT + "!!")


def test_the_handler_of_a_failure_gets_the_whole_input(kit):
    kit.client.start(apps.fail, DOCUMENT)
    assert kit.client.start(apps.listen, ["text"], run_id="reported").result() == [digest(f"2020 {TEXT}")]


def test_a_fork_and_a_restart_outlive_their_origin(kit):
    run = kit.client.start(apps.two_steps, TEXT)
    expected = run.result()
    kit.client.workflows.pause("two_steps")
    kit.skip(10)
    apps.executed.clear()
    again = run.fork("make#2"), run.restart()
    run.delete()
    let_days_pass(kit, 40)
    kit.client.workflows.resume("two_steps")
    assert [each.result() for each in again] == [expected] * 2
    assert sorted(apps.executed) == ["1", "2", "2"]


def test_many_starts_may_each_be_large(kit):
    inputs = ["a", TEXT, "b", TEXT + "1"]
    assert [run.result() for run in kit.client.start_many(apps.echo, inputs)] == inputs


def test_a_waiting_run_keeps_its_values_for_as_long_as_it_waits(kit):
    run = kit.client.start(apps.pile, [1_000_000, 2_000_000])
    let_days_pass(kit, 40)
    run.signal("go")
    assert run.result() == 3_000_000
    kit.skip(31 * DAYS)
    assert stored_bytes(kit) == 0


def test_an_entity_answers_with_large_values_and_does_not_pile_them_up(kit):
    run = kit.client.start(apps.Shelf)
    assert [run.update("put", f"{TEXT}{number}") for number in range(3)] == [f"{TEXT.upper()}{n}" for n in range(3)]
    everything = stored_bytes(kit)
    let_days_pass(kit, 20)
    # Its journal has the last message and its answer.
    assert stored_bytes(kit) == everything / 3
    assert run.state() == {"last": digest(f"{TEXT}2")}


def test_a_start_that_kafka_refuses_leaves_nothing(kit, monkeypatch):
    fail_sends(kit, monkeypatch, refused=True)
    with pytest.raises(headrace.ConfigError):
        kit.client.start(apps.echo, TEXT)
    assert stored_bytes(kit) == 0


def test_a_refused_repeat_leaves_the_value_of_the_start_that_was_accepted(kit, monkeypatch):
    run = kit.client.start(apps.echo, TEXT, run_id="r", at=kit.now + DAYS)
    with monkeypatch.context() as patch:
        fail_sends(kit, patch, refused=True)
        with pytest.raises(headrace.ConfigError):
            kit.client.start(apps.echo, TEXT, run_id="r")
    assert run.result() == TEXT


def test_a_start_that_timed_out_keeps_its_value_for_as_long_as_it_could_arrive(kit, monkeypatch):
    fail_sends(kit, monkeypatch)
    with pytest.raises(headrace.Unavailable):
        kit.client.start(apps.echo, TEXT)
    let_days_pass(kit, 14)
    assert stored_bytes(kit) > 0
    let_days_pass(kit, 3)
    assert stored_bytes(kit) == 0


def test_expiry_spares_a_value_that_was_sent_for_the_next_run_of_the_id(kit, monkeypatch):
    kit.client.start(apps.echo, "first", run_id="r").result()
    kit.skip(29 * DAYS)
    delayed = []

    async def send(records, **_):
        delayed.extend(records)
        return [SendFailure("slow") for _ in records]

    with monkeypatch.context() as patch:
        patch.setattr(kit._connection.broker, "send", send)
        with pytest.raises(headrace.Unavailable):
            kit.client.start(apps.echo, TEXT, run_id="r")
    kit.skip(2 * DAYS)
    kit._world.cluster.append(delayed[0])
    assert kit.client.run("r").result() == TEXT


def test_a_closed_workspace_gets_no_value_and_an_erased_one_keeps_none(kit):
    kit.client.start(apps.echo, TEXT, workspace="acme").result()
    kit.client.workspaces.erase("acme")
    kit.skip(60)
    with pytest.raises(headrace.Refused, match="closed"):
        kit.client.start(apps.echo, TEXT, workspace="acme")
    assert not [name for name, _ in documents_in(kit) if name == schema.VALUES]


def test_large_values_are_encrypted():
    with Kit(apps.app, encryption={"keys": [new_key()]}) as kit:
        assert kit.client.start(apps.delegate, [TEXT]).result() == [digest(TEXT)]
        assert stored_bytes(kit) > 3 * len(TEXT)
        assert not holding("Zq7marker", documents_in(kit))


def test_a_lost_input_fails_its_run_and_a_lost_result_parks_it(kit):
    late = kit.client.start(apps.echo, TEXT, at=kit.now + DAYS)
    waiting = kit.client.start(apps.pile, [1_000_000])
    ended = kit.client.start(apps.produce, 1_000_000)
    kit.skip(120)
    lose_values(kit)
    waiting.signal("go")
    with pytest.raises(headrace.RunFailed, match="VALUE_MISSING"):
        late.result()
    with pytest.raises(headrace.BadInput, match="VALUE_MISSING"):
        ended.result()
    assert "is not there any more" in waiting.describe().waiting_for


def test_a_message_cannot_name_another_runs_value(kit):
    kit.client.start(apps.echo, TEXT, run_id="mine").result()
    [start] = [each for each in records_in(kit) if b"@large" in each.value]
    forged = json.loads(start.value) | {"run_id": "theirs"}
    kit._world.cluster.append(Outgoing(start.lane, None, json.dumps(forged).encode()))
    with pytest.raises(headrace.RunFailed, match="VALUE_MISSING"):
        kit.client.run("theirs").result()


def test_text_that_looks_like_a_reference_stays_text(kit):
    for text in ("(a large value of 1,000,000 bytes)", f"@large:{'0' * 32}:31000000:"):
        assert kit.client.start(apps.echo, text).result() == text


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)


TRICKY = st.text('"\\[]{}x', max_size=6)


@given(st.recursive(TRICKY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3)))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value):
    for _ in range(payloads.MAX_NESTING - depth_of(value)):
        value = [value]
    payloads.check_limits(json.dumps(value).encode(), "it")
    with pytest.raises(headrace.BadInput, match="nested"):
        payloads.check_limits(json.dumps([value]).encode(), "it")


def test_a_value_that_does_not_fit_in_memory_says_so():
    def exhaust(value):
        raise MemoryError

    with pytest.raises(headrace.BadInput, match=r"LIMIT_EXCEEDED.*quarantine\.memory_mb"):
        Codec(Annotated[int, pydantic.AfterValidator(exhaust)], "it").decode(b"1")


def test_a_long_list_keeps_its_types():
    rows = [apps.Row(number=number, day=date(2020, 1, 1)) for number in range(30_000)]
    pairs = [(number, "x" * 300) for number in range(4000)]
    for hint, value in ((list[apps.Row], rows), (list[Any], pairs)):
        data = Codec(hint, "it").encode(value)
        assert len(data) > payloads.MAX_BYTES
        assert Codec(hint, "it").decode(data, payloads.types_of(data)) == value
