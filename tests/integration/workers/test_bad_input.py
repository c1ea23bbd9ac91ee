"""Messages that can never be handled, and values that only look as if they could not."""

import pytest

from headrace.model.topics import LANES, MAIN
from tests.integration.workers.rig import PATIENCE, failure_of

START = b'{"workflow": "quick", %s}'
BAD = {
    "not JSON": (b"hello", None, "INVALID_JSON", "JSON"),
    "empty": (b"", None, "INVALID_JSON", "truncated"),
    "cut short": (b'{"workflow": "qui', None, "INVALID_JSON", "truncated"),
    "bad UTF-8": (START % b'"input": "\xff\xfe"', None, "INVALID_JSON", "UTF-8"),
    "tombstone": (None, None, "INVALID_MESSAGE", "tombstone"),
    "not an object": (b"[1, 2]", None, "INVALID_MESSAGE", "object"),
    "wrong type": (b'{"workflow": 5}', None, "INVALID_MESSAGE", "workflow"),
    "no workflow": (b'{"run_id": "r"}', None, "INVALID_MESSAGE", "workflow"),
    "empty id": (START % b'"run_id": ""', None, "INVALID_MESSAGE", "run_id"),
    "unknown type": (START % b'"type": "launch"', None, "INVALID_MESSAGE", "type"),
    "unknown v": (START % b'"v": 2', None, "UNSUPPORTED_VERSION", "`v` is 2"),
    "garbled attempt": (START % b'"input": 1', b"\xffmany", "INVALID_HEADER", "x-delivery-attempt"),
    "attempt zero": (START % b'"input": 2', b"0", "INVALID_HEADER", "x-delivery-attempt"),
    "too deep": (START % (b'"input": ' + b"[" * 5000 + b"]" * 5000), None, "LIMIT_EXCEEDED", "nest"),
    "too large": (START % (b'"input": "' + b"x" * 950_000 + b'"'), None, "LIMIT_EXCEEDED", "900 KB"),
    "long id": (START % (b'"run_id": "' + b"x" * 257 + b'"'), None, "LIMIT_EXCEEDED", "256"),
}
AWKWARD = [2**63, -(2**70), 1e308, "nul\0inside", {"$set": {"a.b": 1}, "": None, "_id": []}, "🌊", [[]], False]


@pytest.fixture(scope="module")
def letters(shared):
    """By name. All are on one partition, ahead of a good message."""
    for name, (value, attempt, _, _) in BAD.items():
        headers = {"x-case": name, **({"x-delivery-attempt": attempt} if attempt else {})}
        shared.produce(value, partition=0, headers=headers)
    shared.produce(START % b'"run_id": "behind"', partition=0)
    shared.client.run("behind").result(PATIENCE)
    shared.wait_drained()
    return {letter["case"]: letter for letter in shared.dead_letters()}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_message_becomes_a_dead_letter_with_its_bytes_cause_and_origin(shared, letters, name):
    value, _, code, cause = BAD[name]
    letter = letters[name]
    assert (letter["error_code"], letter["value"]) == (code, value)
    assert cause in letter["error_message"]
    origin = letter["origin_topic"], letter["origin_partition"], letter["origin_offset"]
    assert origin == (shared.topic(), "0", str(list(BAD).index(name)))


def test_only_the_good_message_behind_them_runs(shared, letters):
    assert shared.executions("quick") == {"behind": 1}
    assert shared.replica.metric("headrace_dead_letters_total") == len(BAD)
    assert "Traceback" not in shared.replica.log


@pytest.mark.parametrize("lane", [lane for lane in LANES if lane != MAIN])
def test_every_other_lane_moves_on_too(shared, letters, lane):
    shared.produce(b"{", lane=lane)
    assert shared.wait_dead_letter(origin_topic=shared.topic(lane))["error_code"] == "INVALID_JSON"
    shared.wait_drained(lane)


def test_any_json_value_survives_as_input_and_result(shared, letters):
    results = [run.result(PATIENCE) for run in shared.client.start_many("echo", AWKWARD)]
    assert repr(results) == repr(AWKWARD)


@pytest.mark.parametrize(
    ("kind", "code"), [("object", "INVALID_RESULT"), ("nan", "INVALID_RESULT"), ("huge", "LIMIT_EXCEEDED")]
)
def test_a_result_that_cannot_be_stored_fails_its_step_at_once(shared, letters, kind, code):
    run = shared.client.start("unstorable", kind)
    failed = failure_of(run)
    assert failed.code == code
    assert "return_unstorable" in failed.message
    assert shared.ledger.count("returning", run=run.run_id) == 1


def test_a_bad_setting_names_itself_and_stops_the_worker(module_cli):
    done = module_cli("worker", "tests.apps.faults:app", env={"HEADRACE_DELIVERY__MAX_ATTEMPTS": "two"}, check=False)
    assert done.returncode == 1
    assert "max_attempts" in done.stderr.lower()
    assert "Traceback" not in done.stderr
