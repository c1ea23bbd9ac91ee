import json
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from headrace.model.errors import ConfigError
from headrace.model.setting_sources import setting_names
from headrace.model.settings import Settings, load_settings
from tests.support.processes import ROOT, environment

NAMES = list(setting_names(Settings))
PROFILE = "# A café's profile\npartitions: 20\nkafka:\n  topic_prefix: a.\n  options:\n    sasl.password: 0123\n"
sharing_fixtures = hypothesis_settings(suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("HEADRACE_", "ENV_WORKFLOW_"))}
    monkeypatch.setattr(os, "environ", {**clean, "HEADRACE_HOME": str(tmp_path)})
    return os.environ


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "profile.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def refusal(*args, **overrides):
    with pytest.raises(ConfigError) as caught:
        load_settings(*args, **overrides)
    return str(caught.value)


def test_the_manual_gives_every_setting():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [name for name in NAMES if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(("name", "partitions", "replicas"), [("standalone", 20, 1), ("cluster", 40, 4)])
def test_profiles(name, partitions, replicas):
    loaded = load_settings(ROOT / f"config/{name}.yaml")
    assert (loaded.partitions, loaded.replicas) == (partitions, replicas)


def test_overrides_beat_the_environment_which_beats_the_file(env, file):
    env["HEADRACE_CONFIG"] = str(file("delivery: {max_attempts: 4, retry_seconds: 4, dead_after_seconds: 4}"))
    env |= {"HEADRACE_DELIVERY__MAX_ATTEMPTS": "5", "HEADRACE_DELIVERY__RETRY_SECONDS": "500ms"}
    for overrides in {"delivery": {"max_attempts": 6}}, {"delivery__max_attempts": 6, "delivery__retry_seconds": None}:
        delivery = load_settings(**overrides).delivery
        assert (delivery.max_attempts, delivery.retry_seconds, delivery.dead_after_seconds) == (6, 0.5, 4)


def test_addresses_come_from_the_local_stack_unless_they_are_set(env, tmp_path):
    assert load_settings().kafka.bootstrap_servers == "127.0.0.1:9092"
    (tmp_path / "stack").mkdir()
    addresses = {"bootstrap_servers": "127.0.0.1:1", "mongo_uri": "mongodb://127.0.0.1:2"}
    (tmp_path / "stack/addresses.json").write_text(json.dumps(addresses))
    env["HEADRACE_MONGO__URI"] = "mongodb://127.0.0.1:3"
    loaded = load_settings()
    assert (loaded.kafka.bootstrap_servers, loaded.mongo.uri) == ("127.0.0.1:1", "mongodb://127.0.0.1:3")


def test_thread_variables(env):
    env |= {"ENV_WORKFLOW_CONSUMER_THREADS": "30", "ENV_WORKFLOW_ROUTER_CONSUMER_THREADS": "5"}
    assert (load_settings().threads, load_settings().router_threads) == (30, 5)
    env["ENV_WORKFLOW_CONSUMER_THREADS"] = "many"
    assert "threads (in ENV_WORKFLOW_CONSUMER_THREADS)" in refusal()


def test_partitions_per_topic(env, file):
    env["HEADRACE_PARTITIONS__WORKFLOW_BATCH"] = "40"
    loaded = load_settings(file("partitions: 20"))
    assert (loaded.partitions_for("WorkFlow-Batch"), loaded.partitions_for("WorkFlow")) == (40, 20)
    assert load_settings().partitions_for("WorkFlow") == 10
    assert load_settings(partitions=3).partitions_for("WorkFlow-Batch") == 3


def test_kafka_options_merge_across_sources_and_stay_as_typed(env, file):
    env |= {"HEADRACE_KAFKA__OPTIONS": '{"log_level": 3}', "HEADRACE_KAFKA__OPTIONS__SASL_USERNAME": "1.10"}
    options = load_settings(file(PROFILE)).kafka.options
    assert options == {"sasl.password": "0123", "sasl.username": "1.10", "log_level": 3}


@pytest.mark.parametrize("throttle", [{}, {"soft": "100/min"}])
def test_a_child_process_rebuilds_the_same_settings(env, throttle):
    parent = load_settings(throttle=throttle, partitions={"WorkFlow": 3})
    env["HEADRACE_THROTTLE__HARD"] = "1/s"
    child = Settings.model_validate_json(parent.model_dump_json(exclude_unset=True))
    assert child == parent
    assert child.throttle.is_set == bool(throttle)


def test_strangers_in_the_environment_are_only_warned_about(env, caplog):
    env |= {"HEADRACE_TREADS": "2", "HEADRACE_METRICS_PORT": "tcp://127.0.0.1:80", "HEADRACE_APP": "a:b"}
    assert load_settings().metrics_port == 9464
    assert caplog.messages == [
        "Ignoring HEADRACE_METRICS_PORT, which holds the address of a Kubernetes Service",
        "Ignoring HEADRACE_TREADS, which is not a setting; did you mean HEADRACE_THREADS?",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        PROFILE.encode("utf-8-sig"),
        PROFILE.encode("utf-16"),
        PROFILE.replace("\n", "\r\n"),
        PROFILE.replace("\n", "\r"),
        PROFILE.replace("partitions", "Partitions"),
        "partitions: '20'\nkafka.topic_prefix: a.\nkafka.options: {sasl: {password: '0123'}}\nmongo:\n",
    ],
)
def test_files_as_people_save_them(file, saved):
    expected = Settings(partitions=20, kafka={"topic_prefix": "a.", "options": {"sasl.password": "0123"}})
    assert load_settings(file(saved)) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("partitons: 3", "did you mean partitions?"),
        ("max_attempts: 3", "did you mean delivery.max_attempts?"),
        ("partitions: {WorkFlw: 3}", "did you mean WorkFlow?"),
        ("partitions: {WorkFlow: 0}", "partitions.workflow"),
        ("partitions: true", "partitions"),
        ("delivery: {max_attempts: 2}", "delivery.max_attempts"),
        ("delivery: {retry_seconds: .nan}", "delivery.retry_seconds"),
        ("retention_days: 7", "should exceed the topics' 7 days"),
        ("throttle: {soft: 100}", "like 10/s"),
        ("replicas: 1\nReplicas: 2", "given twice"),
        ("mongo:\n  uri: hunter2\n  uri: hunter2", "line 3: the key mongo.uri is given twice"),
        ("mongo:\n  uri: 'hunter2\nreplicas: 1\n", "line 2, near the key uri"),
        ("mongo:\n  uri: *hunter2", "near the key uri"),
        ("mongo:\n  uri: !hunter2", "put quotes around the value of mongo.uri"),
        ("mongo:\n\turi: hunter2", "line 2, near the key uri"),
        ("mongo: {uri: 'user:hunter2@host'}", "should begin with mongodb://"),
        ("mongo: hunter2", "should be a mapping"),
        ("kafka: {bootstrap_servers: 'user:hunter2@host'}", "should be host:port"),
        ("kafka: {options: {sasl.password: [hunter2]}}", "kafka.options.sasl.password"),
        ("kafka: {options: {sasl.password:hunter2}}", "a space after"),
        ("kafka: {sasl.password=hunter2}", "a space after"),
        ("- hunter2", "should hold settings"),
        ("a: &a [*a]", "nested too deeply"),
        (b"mongo: \xff", "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause_and_no_secret(file, content, expected):
    message = refusal(file(content))
    assert "profile.yaml" in message
    assert expected in message
    assert "hunter2" not in message


def test_repr_shows_no_secret():
    loaded = load_settings(mongo__uri="mongodb://a:hunter2@127.0.0.1", kafka__options={"sasl.password": "hunter2"})
    assert "hunter2" not in f"{loaded} {loaded!r}"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


@sharing_fixtures
@given(st.sampled_from(NAMES), VALUES)
def test_any_value_is_kept_or_refused_by_name(name, value):
    try:
        loaded = load_settings(**{name: value})
    except ConfigError as error:
        assert name in str(error)
    else:
        assert Settings.model_validate_json(loaded.model_dump_json(exclude_unset=True)) == loaded


@sharing_fixtures
@given(st.integers(0, len(PROFILE)), st.text("{}[]:,-?&*!|>'\"%@#\\\n\t \0ux1", max_size=6))
def test_a_damaged_file_is_read_or_refused_by_name(file, place, damage):
    path = file(PROFILE[:place] + damage + PROFILE[place:])
    with suppress(ConfigError):
        assert isinstance(load_settings(path), Settings)
        return
    assert str(path) in refusal(path)


@sharing_fixtures
@given(st.integers(1, 999), st.floats(0, 60), st.text(min_size=1))
def test_the_environment_carries_settings_unchanged(env, count, seconds, password):
    wanted = Settings(partitions={"WorkFlow": count}, drain_seconds=seconds, kafka={"options": {"a.b": password}})
    env |= environment(wanted)
    assert load_settings() == wanted
