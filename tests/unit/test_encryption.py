"""Encryption on the kit: what is stored, and what processes with other keys or none make of it."""

import base64
from datetime import timedelta

import pytest

import headrace
from headrace.client.connection import Connection
from headrace.model import records, topics
from headrace.model.encrypted import AWAITS_KEY, HIDDEN
from headrace.model.records import Outgoing
from headrace.model.settings import load_settings
from headrace.store.database import Update
from headrace.store.schema import DATA_KEYS, JOURNAL, LOCKS, MAIL, RUNS, SCHEDULES, WORKERS
from headrace.testing import Kit
from headrace.testing.kit import _KitClient
from tests.apps import personal as apps
from tests.support.personal import documents_in, holding, new_key, records_in, use_everything
from tests.support.processes import changed

MARKER = "Zq7marker"
OLD, NEW = new_key(), new_key()


@pytest.fixture
def kit():
    with Kit(apps.app, encryption={"keys": [OLD]}) as kit:
        yield kit


def with_keys(kit, *keys):
    return changed(kit._world.settings, encryption={"keys": keys})


def redeploy(kit, *keys):
    kit._world.settings = with_keys(kit, *keys)
    kit.deploy(apps.app)


def client_with(kit, *keys):
    return _KitClient(kit._world, Connection(with_keys(kit, *keys), *kit._world.connect()))


async def tick(ctx, text):
    return text


def plant(kit):
    use_everything(kit.client, MARKER)
    scheduled = headrace.App()
    scheduled.workflow(name="quick", schedule=headrace.Every(3600, input=MARKER))(tick)
    kit.skip(timedelta(days=2))
    kit.deploy(scheduled)
    kit.skip(3700)


def test_a_marker_in_every_kind_of_payload_is_found_only_with_encryption_off(kit):
    with Kit(apps.app) as plain:
        plant(plain)
        assert {name for name, _ in holding(MARKER, documents_in(plain))} == {RUNS, JOURNAL, MAIL, LOCKS, SCHEDULES}
        lanes = {topics.MAIN, topics.CONTROL, topics.ROWS, topics.DEAD_LETTER}
        assert {record.lane for record in holding(MARKER, records_in(plain))} == lanes
    plant(kit)
    assert holding(MARKER, [*documents_in(kit), *records_in(kit)]) == []
    assert {each.code for each in kit.dead_letters if MARKER.encode() in each.value} == {
        "RUN_FINISHED",
        "RUN_NOT_FOUND",
    }


def test_an_error_that_a_parked_run_quotes_is_encrypted(kit):
    run, unfitting = kit.client.start(apps.waiting, MARKER), headrace.App()

    @unfitting.workflow
    async def waiting(ctx, text):
        raise ValueError(text)

    kit.deploy(unfitting)
    run.signal("go")
    assert MARKER in run.describe().waiting_for
    assert client_with(kit).run(run.id).describe().waiting_for == HIDDEN
    assert holding(MARKER, documents_in(kit)) == []


def test_each_workspace_has_a_key_of_its_own_even_when_their_runs_fail_alike(kit):
    runs = [kit.client.start(apps.failing, "x", workspace=name) for name in ("a", "a/b", "b")]
    kit.skip(1)
    keys = {each["scope"]: bytes.fromhex(each["id"]) for name, each in documents_in(kit) if name == DATA_KEYS}
    assert sorted(keys) == ["a", "a%2Fb", "b"]
    heads = [each for name, each in documents_in(kit) if name == RUNS]
    assert len(heads) == len(runs)
    for head in heads:
        own = keys[head["_id"].partition("/")[0]]
        assert own in head["input"]
        assert own in head["error"]["encrypted"]


def test_plain_runs_and_messages_still_read_after_keys_are_set():
    with Kit(apps.app) as kit:
        older = kit.client.start(apps.waiting, "before")
        redeploy(kit, OLD)
        newer = kit.client.start(apps.waiting, MARKER, signal=("go", MARKER))
        client = client_with(kit, OLD)
        client.run(older.id).signal("go", "after")
        assert client.run(older.id).result() == ["before", "after"]
        assert client.run(newer.id).result() == [MARKER, MARKER]
        assert holding(MARKER, documents_in(kit)) == []


def test_a_client_without_keys_sees_ids_and_codes_and_is_told_why_it_gets_no_result(kit):
    client = client_with(kit)
    done, failed = client.start(apps.quick, "x", tags={"customer": "amy"}), client.start(apps.failing, "x")
    with pytest.raises(headrace.Unavailable, match=r"encryption\.keys"):
        done.result()
    with pytest.raises(headrace.RunFailed, match="STEP_FAILED"):
        failed.result()
    about = done.describe()
    assert (about.status, about.input, about.tags) == ("COMPLETED", HIDDEN, {"customer": "amy"})
    assert failed.describe().error.message == HIDDEN
    with pytest.raises(headrace.Unavailable, match=r"encryption\.keys"):
        done.restart()
    with pytest.raises(headrace.Unavailable, match=r"encryption\.keys"):
        client.start(apps.Diary).update("write", "x")


def test_a_client_with_the_wrong_key_sends_nothing(kit):
    kit.client.start(apps.quick, "x").result()
    sent = len(records_in(kit))
    with pytest.raises(headrace.Unavailable, match="data key of the workspace default"):
        client_with(kit, NEW).start(apps.quick, "x")
    assert len(records_in(kit)) == sent


@pytest.mark.parametrize("wrong", [(), (NEW,)], ids=["no key", "another key"])
def test_a_worker_that_lacks_the_key_parks_runs_and_loses_nothing(kit, wrong):
    client = kit.client
    begun = client.start(apps.waiting, "begun")
    failed = client.start(apps.failing, "x")
    kit.skip(1)
    redeploy(kit, *wrong)
    plain = client.run(client_with(kit).start(apps.waiting, "plain").id)
    new = client.start(apps.logging_in, apps.Login(password="new"))
    fork = failed.fork(from_step="fail#1")
    for run in (begun, plain):
        run.signal("go", "one")
        run.signal("go", "two")
    kit.skip(timedelta(hours=1))
    for run in (begun, plain, new, fork):
        assert (run.describe().status, run.describe().waiting_for) == ("WAITING", AWAITS_KEY)

    redeploy(kit, OLD, NEW)
    client = client_with(kit, OLD, NEW)
    assert [client.run(run.id).result() for run in (begun, plain, new)] == [["begun", "one"], ["plain", "one"], "new"]
    with pytest.raises(headrace.RunFailed, match="cannot use x"):
        client.run(fork.id).result()


def test_a_worker_that_lacks_the_key_fails_a_query_and_keeps_a_row_event(kit):
    diary = kit.client.start(apps.Diary)
    diary.update("write", "x")
    redeploy(kit)
    with pytest.raises(headrace.RunFailed, match="KEY_MISSING"):
        diary.query("has", "x")
    kit.client.rows.changed("people", "1", "created", row={"name": MARKER})
    [letter] = kit._world.cluster.records(topics.DEAD_LETTER)
    assert letter.headers[records.ERROR_CODE] == b"KEY_MISSING"
    assert holding(MARKER, records_in(kit)) == []
    redeploy(kit, OLD)
    assert MARKER.encode() in kit.dead_letters[0].value


@pytest.mark.parametrize("field", ["wrapped", "scope"])
def test_a_data_key_that_cannot_be_decoded_does_not_make_anyone_loop(kit, field):
    assert kit.client.start(apps.quick, "a").result() == "a"
    damage = Update({"_id": "default/0"}, {"$set": {field: 5}})
    kit._world.call(kit._connection.store.database.update(DATA_KEYS, [damage]))
    with pytest.raises(headrace.Unavailable, match="data key of the workspace default"):
        client_with(kit, OLD).start(apps.quick, "b")
    redeploy(kit, OLD)
    kit._world.cluster.append(Outgoing(topics.MAIN, None, b'{"workflow": "quick", "input": "c", "run_id": "c"}'))
    assert kit.client.run("c").result() == "c"


def test_keys_rotate_and_no_run_is_rewritten(kit):
    done, waiting = kit.client.start(apps.quick, "done"), kit.client.start(apps.waiting, "open")

    def stored():
        return [each for each in documents_in(kit) if each[0] in (RUNS, JOURNAL)]

    def wrappings():
        return [len(each["wrapped"]) for name, each in documents_in(kit) if name == DATA_KEYS]

    before = repr(stored())
    for keys, count in (((NEW, OLD), 2), ((OLD,), 1), ((NEW, OLD), 2), ((NEW,), 1)):
        redeploy(kit, *keys)
        kit.skip(30)
        assert wrappings() == [count]
    assert repr(stored()) == before
    with pytest.raises(headrace.Unavailable):
        client_with(kit, OLD).run(done.id).result()
    client = client_with(kit, NEW)
    client.run(waiting.id).signal("go", "on")
    assert [client.run(each.id).result() for each in (done, waiting)] == ["done", ["open", "on"]]


def test_an_altered_page_parks_its_run(kit):
    run = kit.client.start(apps.waiting, "x")
    pages = kit._world.server.collections[JOURNAL]
    page = next(iter(pages.documents.values()))
    pages.put(page | {"entries": page["entries"][:-1] + bytes([page["entries"][-1] ^ 1])})
    kit.deploy(apps.app)
    run.signal("go")
    assert run.describe().waiting_for == AWAITS_KEY


@pytest.mark.parametrize("value", [b"\xff\x01" + MARKER.encode(), b"", None, b'{"imput": "%s"}' % MARKER.encode()])
def test_a_dead_letter_of_any_bytes_is_encrypted_and_comes_back_whole(kit, value):
    kit._world.cluster.append(Outgoing(topics.MAIN, b"k", value, {"theirs": MARKER.encode()}))
    kit.skip(1)
    assert holding(MARKER, kit._world.cluster.records(topics.DEAD_LETTER)) == []
    [letter] = kit.dead_letters
    assert (letter.value, letter.code[:8]) == (value, "INVALID_")


def test_keys_are_refused_while_a_released_worker_lives():
    with Kit(apps.app) as kit:
        kit._world.server.insert(WORKERS, [{"_id": "old.1", "v": 1, "expires": 2**60}])
        with pytest.raises(headrace.Refused, match="earlier release"):
            client_with(kit, OLD).start(apps.quick, "x")
        with pytest.raises(headrace.ConfigError, match="Upgrade every worker first"):
            redeploy(kit, OLD)


@pytest.mark.parametrize(
    "text", ["{0},{1}", " {0}, {1}\n", "{0}\r\n{1}\r\n", '["{0}", "{1}"]', "\ufeff{0} {1}"], ids=repr
)
def test_keys_are_read_as_people_write_them(monkeypatch, text):
    monkeypatch.setenv("HEADRACE_ENCRYPTION__KEYS", text.format(OLD, NEW.replace("+", "-").replace("/", "_")))
    settings = load_settings()
    assert settings.encryption.keys == (OLD, NEW)
    assert OLD not in repr(settings)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("not base64!", "key 2 is not base64"),
        (base64.b64encode(b"k" * 16).decode(), "key 2 has 16 bytes"),
        ("ab" * 32, "key 2 has 48 bytes"),
        (17, "key 2 is not base64"),
    ],
)
def test_a_malformed_key_is_named_and_not_shown(key, cause):
    with pytest.raises(headrace.ConfigError, match=f"encryption.keys.*{cause}") as caught:
        load_settings(encryption={"keys": [OLD, key]})
    assert OLD not in str(caught.value)
    assert str(key) not in str(caught.value)
