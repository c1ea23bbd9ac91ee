import json

import pytest

from headrace import Status
from headrace.client.results import Page
from headrace.model import records
from headrace.model.errors import Refused
from headrace.model.records import Outgoing
from headrace.model.topics import DEAD_LETTER, MAIN
from tests.support.waiting import wait_for


def letters(on, workspace, count=1):
    def listed():
        found = on.call(on.dead_letters.list(workspace=workspace, limit=200)).items
        return found if len(found) >= count else None

    return wait_for(listed)


def start(workspace, **more):
    return json.dumps({"workflow": "echo", "workspace": workspace, "input": 7, **more}).encode()


def test_a_message_goes_back_with_its_identity_and_time(shared, on, command, workspace):
    sent_at = on.connection.store.now() - 3_600_000
    garbled = Outgoing(MAIN, b"k", start(workspace), {"x-delivery-attempt": b"many", "mine": b"kept"}, sent_at)
    on.call(on.connection.send([garbled]))
    [letter] = letters(on, workspace)
    assert (letter.code, letter.redriven) == ("INVALID_HEADER", None)

    assert command("dead-letters", "redrive", letter.id, "--json").json()["done"] == 1
    assert command("dead-letters", "redrive", letter.id, "--json").json()["skipped"] == 1
    assert command("dead-letters", "redrive", letter.id, "--again", "--json").json()["done"] == 1
    assert command("dead-letters", "list", "-w", workspace, "--json").json()[0]["redriven"]

    async def copies():
        return [each async for each in on.connection.kafka.records(MAIN) if each.value == garbled.value]

    _, first, second = on.call(copies())
    assert sorted(first.headers) == ["mine", "x-message-id", "x-origin-timestamp"]
    assert int(first.headers["x-origin-timestamp"]) == sent_at < first.timestamp_ms - 3_000_000
    assert second.headers == first.headers
    assert on.call(on.run(first.headers["x-message-id"].decode(), workspace).result(30)) == 7
    assert len(command("runs", "list", "-w", workspace, "--json").json()) == 1


def test_a_failed_signal_is_delivered_again_and_only_once(shared, client, on, workspace):
    tally = client.start("Tally", workspace=workspace, run_id="t")
    tally.signal("add_when_open", workspace, id="s")
    [letter] = letters(on, workspace)
    shared.ledger.open_gate(workspace)
    on.call(on.dead_letters.redrive(letter.id))
    on.call(on.dead_letters.redrive(letter.id, again=True))
    # One run's mail is handled in order, so this answer comes after both copies.
    assert tally.update("add", 0) == 1


def test_a_capped_run_is_retried(client, on, command, workspace):
    on.call(on.connection.send([Outgoing(MAIN, b"a", start(workspace, run_id="a"), {"x-delivery-attempt": b"65"})]))
    letters(on, workspace)
    run = client.run("a", workspace=workspace)
    assert run.describe().status is Status.FAILED
    redrive = ("dead-letters", "redrive", "--code", "MAX_DELIVERIES_EXCEEDED", "-w", workspace, "--json")
    assert command(*redrive, "--dry-run").json() == {"matched": 1}
    assert command(*redrive).json()["done"] == 1
    assert (run.result(30), run.describe().retries) == (7, 1)
    assert command(*redrive).json()["done"] == 0


def test_a_capped_run_that_was_never_stored_starts_afresh(shared, client, on, workspace):
    headers = {
        "x-error-code": b"MAX_DELIVERIES_EXCEEDED",
        "x-delivery-attempt": b"65",
        "x-origin-topic": (shared.settings.kafka.topic_prefix + MAIN).encode(),
        "x-workspace": workspace.encode(),
        "x-run-id": b"a",
    }
    on.call(on.connection.send([Outgoing(DEAD_LETTER, b"a", start(workspace, run_id="a"), headers)]))
    assert on.call(on.dead_letters.redrive_all(workspace=workspace)).done == 1
    assert client.run("a", workspace=workspace).result(30) == 7


def test_a_trigger_that_raised_fires_on_redrive(shared, client, on, workspace):
    client.rows.changed("orders", "1", "created", {}, workspace=workspace)
    [letter] = letters(on, workspace)
    assert (letter.code, letter.workflow) == ("TRIGGER_FAILED", "picky")
    shared.ledger.open_gate("mended")
    on.call(on.dead_letters.redrive(letter.id))
    assert len(shared.ledger.wait("picky")) == 1


def test_what_cannot_go_back_is_refused_with_the_reason(shared, client, on, workspace):
    origin = (shared.settings.kafka.topic_prefix + MAIN).encode()
    kinds = [{}, {"x-origin-topic": origin, "x-truncated-from-bytes": b"2000000"}, {"x-origin-topic": b"elsewhere"}]
    on.call(on.connection.send([Outgoing(DEAD_LETTER, b"k", start(workspace), each or None) for each in kinds]))
    ended = client.start("echo", workspace=workspace)
    ended.result(30)
    ended.signal("late")
    found = letters(on, workspace, 4)

    result = on.call(on.dead_letters.redrive_all(workspace=workspace))
    assert (result.done, result.refused) == (0, 4)
    reasons = " ".join(refusal.reason for refusal in result.refusals)
    for reason in ("no x-origin-topic", "2000000 bytes", "elsewhere, which is not", "COMPLETED"):
        assert reason in reasons
    with pytest.raises(Refused, match="cannot be redriven"):
        on.call(on.dead_letters.redrive(found[0].id))
    with pytest.raises(Refused, match="no dead letter"):
        on.call(on.dead_letters.redrive("0-999999"))
    assert not any(letter.redriven for letter in letters(on, workspace))


def test_a_filter_fills_its_pages_from_the_whole_topic_and_a_redrive_keeps_to_its_count(settings, connect):
    on = connect(settings)
    on.call(on.connection.broker.ensure_topics())

    def send(numbers, code):
        headers = {records.ERROR_CODE: code.encode()}
        on.call(on.connection.send([Outgoing(DEAD_LETTER, b"%d" % n, b"%d" % n, headers) for n in numbers]))

    for number in range(7):
        send([number], "INVALID_JSON")
    send(range(7, 2500 * len(on.call(on.connection.kafka.offsets(DEAD_LETTER)))), "STEP_FAILED")
    pages, cursor = [], None
    while cursor or not pages:
        page = on.call(on.dead_letters.list(code=" invalid_json", limit=3, cursor=cursor))
        pages.append(page.items)
        cursor = page.cursor
    found = [letter for page in pages for letter in page]
    assert ([len(page) for page in pages], sorted(letter.value for letter in found)) == ([3, 3, 1], list("0123456"))
    assert found == sorted(found, key=lambda letter: letter.at, reverse=True)
    assert on.call(on.dead_letters.list(workspace="nobody")) == Page([], None)

    counted = on.call(on.dead_letters.count(code="INVALID_JSON"))
    send(range(5), "INVALID_JSON")
    # None has a topic to go back to, so each that is tried is refused.
    assert on.call(on.dead_letters.redrive_all(code="INVALID_JSON", bound=counted.bound)).refused == counted.count == 7
