"""`headrace topics` and `headrace scale`, and a Kafka that demands a password and denies changes."""

import shutil

import pytest
import uvloop
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from headrace.broker.kafka import KafkaBroker
from headrace.model.errors import ConfigError
from headrace.model.records import Outgoing
from headrace.model.topics import DEAD_LETTER, MAIN, TOPICS
from headrace.stack.native import throwaway_stack
from headrace.stack.server import HOST
from tests.support.processes import ROOT, changed, run_cli
from tests.support.services import fresh_settings
from tests.support.waiting import wait_for

FROM_FILE = {"HEADRACE_PARTITIONS": None}


def sizes(admin, settings):
    prefix, found = settings.kafka.topic_prefix, admin.list_topics(timeout=60).topics
    return {name.removeprefix(prefix): len(found[name].partitions) for name in found if name.startswith(prefix)}


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_topics_are_planned_created_grown_and_never_shrunk(cli, admin, settings):
    assert {(row["action"], row["wanted"]) for row in cli("topics", "plan", "--json").json()} == {("create", 2)}
    assert sizes(admin, settings) == {}
    cli("topics", "apply")
    done = cli("topics", "apply", partitions={"default": 1, MAIN: 3})
    assert "cannot shrink" in done.stderr
    assert sizes(admin, settings) == {topic.name: 2 for topic in TOPICS} | {MAIN: 3}
    [described] = admin.describe_configs([ConfigResource("topic", settings.kafka.topic_prefix + MAIN)]).values()
    assert described.result()["retention.ms"].value == str(7 * 86_400_000)


def test_scale_plans_applies_and_can_be_run_again(cli, admin, settings, tmp_path):
    overlay = shutil.copytree(ROOT / "deploy/kubernetes/overlays/cluster", tmp_path / "my overlay")
    profile = overlay / "headrace.yaml"
    profile.write_bytes(b"\xef\xbb\xbf# Ours\r\npartitions: 1 # small\r\nreplicas: 4\r\nthreads: 1\r\n")
    main = settings.kafka.topic_prefix + MAIN
    admin.create_topics([NewTopic(main, 1)])[main].result()
    before = contents(overlay)
    arguments = "scale", "--overlay", overlay, "--partitions", 2

    plan = cli(*arguments, "--replicas", 1, env=FROM_FILE).stdout
    assert all(text in plan for text in ("partitions: 1 -> 2", "backlog stays", "too few threads", "--apply"))
    assert (contents(overlay), sizes(admin, settings)) == (before, {MAIN: 1})

    done = cli(*arguments, "--replicas", 3, "--apply", env=FROM_FILE).stdout
    assert f"kubectl apply -k '{overlay}'" in done
    assert "1 of 3 workflowconsumer replicas would be idle" in done
    assert sizes(admin, settings) == {topic.name: 2 for topic in TOPICS}
    after = {
        "headrace.yaml": before["headrace.yaml"].replace(b"partitions: 1", b"partitions: 2").replace(b"4", b"3"),
        "kustomization.yaml": before["kustomization.yaml"].replace(b"count: 4", b"count: 3"),
    }
    assert contents(overlay) == after

    # As if it had stopped before the last file.
    profile.write_bytes(before["headrace.yaml"])
    again = cli(*arguments, "--replicas", 3, "--apply", "--json", env=FROM_FILE).json()
    assert {row["action"] for row in again["topics"]} == {"keep"}

    refused = cli("scale", "--overlay", overlay, "--partitions", 1, "--apply", check=False)
    assert refused.returncode == 1
    assert f"{main} has 2" in refused.stderr
    assert contents(overlay) == after


def test_more_copies_than_brokers_names_every_topic(run):
    async def scenario(lab):
        prefix = f"{lab.settings.kafka.topic_prefix}wide."
        with pytest.raises(ConfigError, match="replication factor 50") as refusal:
            await lab.connect(kafka__topic_prefix=prefix, kafka__replication_factor=50).ensure_topics()
        assert all(f"create {prefix}{topic.name} with" in str(refusal.value) for topic in TOPICS)

    run(scenario)


GUARDED = {
    "listeners": f"PLAINTEXT://{HOST}:$port,CONTROLLER://{HOST}:$controller_port,USERS://{HOST}:$extra_port",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,USERS:SASL_PLAINTEXT",
    "sasl.enabled.mechanisms": "PLAIN",
    "listener.name.users.plain.sasl.jaas.config": (
        'org.apache.kafka.common.security.plain.PlainLoginModule required user_app="right-password";'
    ),
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
}


@pytest.mark.slow
def test_a_kafka_that_denies_changes_gets_a_list_to_ask_for(tmp_path):
    with throwaway_stack(kafka_properties=GUARDED) as stack:
        owner = AdminClient({"bootstrap.servers": stack.addresses.bootstrap_servers})
        login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "app"}
        settings = changed(
            fresh_settings(stack.addresses),
            kafka__bootstrap_servers=f"{HOST}:{stack.kafka[0].extra_port}",
            kafka__options=login | {"sasl.password": "right-password"},
        )
        prefix = settings.kafka.topic_prefix
        profile = tmp_path / "profile.yaml"
        profile.write_text("partitions: 1\n")

        def scale(**overrides):
            arguments = "scale", "--config", profile, "--partitions", 2, "--apply"
            return run_cli(*arguments, settings=settings, check=False, **overrides)

        def allow(kind, *operations):
            scope = kind, prefix, ResourcePatternType.PREFIXED, "User:app", "*"
            rules = [AclBinding(*scope, operation, AclPermissionType.ALLOW) for operation in operations]
            for created in owner.create_acls(rules).values():
                created.result()

        wrong = scale(kafka__options={"sasl.password": "wrong-password"}).stderr
        assert "Authentication failed" in wrong
        assert "wrong-password" not in wrong
        assert f"{prefix}{DEAD_LETTER} (2 partitions)" in scale().stderr

        owner.create_topics([NewTopic(prefix + MAIN, 1)])[prefix + MAIN].result()
        allow(ResourceType.TOPIC, AclOperation.READ, AclOperation.WRITE)
        allow(ResourceType.GROUP, AclOperation.READ)
        denied = wait_for(lambda: "Ask its owner to:" in (said := scale().stderr) and said)
        assert f"grow {prefix}{MAIN} from 1 to 2 partitions" in denied
        assert all(f"create {prefix}{topic.name} with 2 partitions" in denied for topic in TOPICS[1:])
        assert profile.read_text() == "partitions: 1\n"

        allow(ResourceType.TOPIC, AclOperation.CREATE, AclOperation.ALTER)
        wait_for(lambda: scale().returncode == 0)
        assert profile.read_text() == "partitions: 2\n"

        async def round_trip():
            broker = KafkaBroker(settings)
            try:
                await broker.send([Outgoing(MAIN, b"k", b"{}")])
                source = broker.subscribe(MAIN, on_assignment=lambda: None, on_loss=print)
                return (await source.read(1))[0].key, sum(row.lag for row in await broker.lag())
            finally:
                await broker.close()

        assert uvloop.run(round_trip()) == (b"k", 1)
