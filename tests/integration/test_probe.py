"""`headrace doctor --probe`: what it says of each lane, and that it leaves nothing behind."""

import asyncio

import pytest
from pymongo import MongoClient

import headrace
from headrace.broker.kafka import KafkaBroker
from headrace.model import topics
from headrace.stack.server import free_port
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.support.waiting import wait_for

# It has row triggers, so its row lanes are not idle ones.
APP = "tests.apps.probed:app"
# A frozen worker keeps its partitions for that long.
STEADY = {"delivery__dead_after_seconds": 60, "kafka__options": {"session.timeout.ms": 60_000}}
ROUTER_LANES = (topics.ROUTER, topics.ROWS_ROUTER)


def probe(cli, *arguments, **options):
    done = cli("doctor", "--probe", "--json", "--seconds", 2, *arguments, check=False, **options)
    report = done.json()
    assert done.returncode == (0 if report["healthy"] else 1)
    said = " ".join(f"{each['level']}: {each['message']}" for each in report["findings"] if each["check"] == "probe")
    return {each["lane"]: each for each in report["probes"]}, said


def outcomes(probes):
    return {lane: each["outcome"] for lane, each in probes.items()}


def written(settings):
    """How many records each topic has had, asked of Kafka."""

    async def ask():
        broker = KafkaBroker(settings)
        try:
            logs = {each.name: await broker.offsets(each.name) for each in topics.TOPICS}
            return {name: sum(log.stop for log in own.values()) for name, own in logs.items() if own}
        finally:
            await broker.close()

    return asyncio.run(ask())


def stored(settings):
    with MongoClient(settings.mongo.uri) as mongo:
        database = mongo[settings.mongo.database]
        return {name: database[name].count_documents({}) for name in database.list_collection_names()}


@pytest.mark.parametrize("release", ["today's", pytest.param("first", marks=pytest.mark.slow)])
def test_a_probe_is_timed_and_leaves_nothing_even_when_it_is_read_late(release, cli, fleet, settings, request):
    variables = request.getfixturevalue("released") if release == "first" else None
    worker = fleet.start(APP, env=variables, **STEADY)
    before = stored(settings)

    probes, said = probe(cli)
    assert outcomes(probes) == dict.fromkeys(topics.LANES, "handled")
    assert all(0 <= each["seconds"] < 15 for each in probes.values())
    assert said.startswith("ok: A probe went through every lane")

    worker.freeze()
    probes, said = probe(cli, "--probe-seconds", 1)
    worker.thaw()
    assert outcomes(probes) == dict.fromkeys(topics.LANES, "stuck")
    assert said == "error: The probe of every lane was first in its partition, and not handled in 1 s."

    assert cli("doctor", "--probe", "--seconds", 2).stdout.count("handled in") == len(topics.LANES)
    wait_for(lambda: worker.metric("headrace_messages_total") == 3 * len(topics.LANES))
    assert written(settings) == dict.fromkeys(topics.LANES, 3) | {topics.DEAD_LETTER: 0}
    assert stored(settings) == before
    assert not [each for each in worker.events() if each["level"] == "error"]


def test_with_no_worker_nothing_is_sent_or_made(cli, settings):
    # Sharding has made the collections already.
    before = stored(settings)
    probes, said = probe(cli)
    assert outcomes(probes) == dict.fromkeys(topics.LANES, "no_worker")
    assert said == "error: No probe was sent to any lane: there is no worker to read it."
    assert (written(settings), stored(settings)) == ({}, before)

    cli("topics", "apply")
    assert set(outcomes(probe(cli)[0]).values()) == {"no_worker"}
    assert set(written(settings).values()) == {0}


def test_a_full_lane_and_a_missing_role_are_told_from_the_lanes_that_work(cli, fleet, settings):
    worker = fleet.start(APP, "--role", "consumer", max_in_flight=10, partitions=1, **STEADY)
    with headrace.Client(settings) as client:
        client.start_many("occupy", range(50), lane="batch")
    wait_for(lambda: worker.metric("headrace_lane_runs", lane=topics.BATCH))

    probes, said = probe(cli, "--probe-seconds", 4, partitions=1)
    expected = dict.fromkeys(topics.LANES, "handled") | dict.fromkeys(ROUTER_LANES, "no_worker")
    assert outcomes(probes) == expected | {topics.BATCH: "behind"}
    assert probes[topics.BATCH]["ahead"] == 50 - worker.metric("headrace_messages_total", lane=topics.BATCH)
    assert "No probe was sent to WorkFlow-Router, WorkSheet-Router" in said
    assert "The probe of WorkFlow-Batch was still behind other messages after 4 s" in said


def test_an_unreachable_kafka_is_a_finding(cli):
    address = f"127.0.0.1:{free_port()}"
    probes, said = probe(cli, env={"HEADRACE_KAFKA__BOOTSTRAP_SERVERS": address})
    assert outcomes(probes) == dict.fromkeys(topics.LANES, "kafka_failed")
    assert address in said


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--probe-seconds", 5], "needs --probe"),
        (["--probe", "--probe-seconds", 0], "from 1 to 600"),
        (["--probe", "--probe-seconds", "nan"], "from 1 to 600"),
    ],
)
def test_a_wrong_wait_is_refused(cli, arguments, complaint):
    done = cli("doctor", *arguments, check=False)
    assert done.returncode == 1 and complaint in done.stderr
