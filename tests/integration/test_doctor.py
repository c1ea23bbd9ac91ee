"""`headrace doctor` against faults and bottlenecks that are really caused."""

import asyncio
import re

import pytest

import headrace
from headrace.doctor.examine import examine
from headrace.stack.server import free_port
from tests.support.processes import changed
from tests.support.proxy import MongoProxy
from tests.support.waiting import wait_for

APP = "tests.apps.loads:app"
STEADY = {"delivery__dead_after_seconds": 10}


class SlowMongo(MongoProxy):
    delay_seconds = 0

    async def _read_reply(self, reader):
        reply = await reader.read(2**20)
        await asyncio.sleep(self.delay_seconds)
        return reply


def send(settings, workflow, count, input=0, **options):
    with headrace.Client(settings) as client:
        client.start_many(workflow, [input] * count, **options)


def diagnose(settings, worker, ready, seconds=3):
    """The first report that names a bottleneck. On a loaded machine a service may be too slow to answer for one."""
    reports = []

    def names_one():
        reports.append(asyncio.run(examine(settings, seconds)))
        print(reports[-1])
        return reports[-1].bottleneck

    wait_for(ready, what=lambda: worker.log[-2000:], interval=0.3)
    wait_for(names_one)
    return reports[-1]


def problems(report):
    return {each["check"]: each for each in report["findings"] if each["level"] != "ok"}


def test_unreachable_services_are_both_named_without_credentials(cli):
    port = free_port()
    variables = {
        "HEADRACE_KAFKA__BOOTSTRAP_SERVERS": f"127.0.0.1:{port}",
        "HEADRACE_KAFKA__OPTIONS": '{"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN",'
        ' "sasl.username": "hidden-user", "sasl.password": "hidden-word"}',
        "HEADRACE_MONGO__URI": f"mongodb://hidden-user:hidden-word@127.0.0.1:{port}/",
    }
    done = cli("doctor", "--json", env=variables, check=False)
    assert done.returncode == 1
    found = problems(done.json())
    assert "kafka.bootstrap_servers" in found["kafka"]["remedy"] and "mongo.uri" in found["mongodb"]["remedy"]
    assert done.json()["drain_seconds"] is None
    assert "hidden" not in done.stdout + done.stderr


def test_it_follows_a_fleet_from_nothing_to_healthy_to_parked_and_throttled(cli, fleet, settings):
    def levels(**overrides):
        report = asyncio.run(examine(changed(settings, **overrides), 2))
        return {each.check: each.level for each in report.findings if each.level != "ok"}

    assert levels() == {"topics": "error"}
    cli("topics", "apply")
    assert levels() == {"groups": "error"}
    unsafe = settings.mongo.uri + ("&" if "?" in settings.mongo.uri else "/?") + "w=1"
    assert levels(mongo__uri=unsafe, partitions=3) == {"groups": "error", "mongodb": "error", "topics": "error"}

    worker = fleet.start(APP, throttle__soft="60/min", **STEADY)
    assert "Nothing is waiting" in cli("doctor").stdout

    send(settings, "light", 1000, workspace="acme")
    send(settings, "absent\x1b[31m", 1, workspace="other")
    wait_for(
        lambda: worker.metric("headrace_runs_throttled_total") > 200 and worker.metric("headrace_runs_parked_total")
    )
    done = cli("doctor", "--seconds", 2, check=False)
    assert done.returncode == 1
    assert re.search(r"error +Runs are parked .* 1 of absent\\x1b", done.stdout)
    assert "Bottleneck: throttling" in done.stdout and "throttle.soft" in done.stdout

    cli("workflows", "pause", "light")
    report = asyncio.run(examine(settings, 2))
    assert "paused" in {each.check for each in report.findings}
    assert "HELD (throttled)" not in {each.queue for each in report.backlog}


def test_too_few_threads(fleet, settings):
    worker = fleet.start(APP, "--role", "consumer", threads=4, **STEADY)
    send(settings, "blocking", 1000)
    report = diagnose(settings, worker, lambda: worker.metric("headrace_steps_total") >= 4, seconds=5)
    assert (report.bottleneck.name, report.bottleneck.setting) == ("threads", "threads"), report
    # Four threads at two seconds a run need 500 s; offsets are committed in lumps.
    assert 150 < report.drain_seconds < 3000


def test_cpu(fleet, settings):
    worker = fleet.start(APP, "--role", "consumer", max_in_flight=50, **STEADY)
    send(settings, "computing", 6000)
    report = diagnose(settings, worker, lambda: worker.metric("headrace_steps_total") > 50)
    assert (report.bottleneck.name, report.bottleneck.replicas_help) == ("cpu", True), report


@pytest.mark.slow
def test_a_hot_partition(fleet, settings):
    async def send_under_one_key():
        async with headrace.AsyncClient(settings) as client:
            await asyncio.gather(*(client.start("blocking", 0, key="one customer") for _ in range(1000)))

    worker = fleet.start(APP, "--role", "consumer", threads=4, **STEADY)
    asyncio.run(send_under_one_key())
    report = diagnose(settings, worker, lambda: worker.metric("headrace_steps_total") >= 4)
    assert (report.bottleneck.name, report.bottleneck.replicas_help) == ("hot_partition", False), report


@pytest.mark.slow
def test_slow_mongodb_slows_intake_and_replicas_are_advised_against(fleet, settings):
    def slots():
        return worker.metric("headrace_lane_slots", lane="WorkFlow")

    with SlowMongo(settings) as proxy:
        worker = fleet.start(APP, "--role", "consumer", mongo__uri=proxy.settings.mongo.uri, max_in_flight=40, **STEADY)
        proxy.delay_seconds = 0.8
        send(settings, "light", 200, input=20)
        report = diagnose(changed(settings, max_in_flight=40), worker, lambda: slots() < 40)
        assert (report.bottleneck.name, report.bottleneck.replicas_help) == ("mongodb", False), report
        assert "Do not add replicas" in report.bottleneck.remedy
        assert "intake" in {each.check for each in report.findings}
        proxy.delay_seconds = 0
        wait_for(lambda: slots() == 40, interval=0.3)


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9"])
def test_a_sample_length_out_of_range_is_refused(seconds):
    from typer.testing import CliRunner

    from headrace.cli.doctor import app

    assert "--seconds" in str(CliRunner().invoke(app, ["--seconds", seconds]).exception)
