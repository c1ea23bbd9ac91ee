import pytest
from confluent_kafka import KafkaError

from headrace.broker.kafka import KafkaBroker
from headrace.broker.options import Options
from headrace.model.errors import ConfigError
from headrace.model.settings import Settings


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("acks", "0", "guarantees"),
        ("topic.request.required.acks", "0", "guarantees"),
        ("enable.idempotence", False, "guarantees"),
        ("enable.auto.offset.store", True, "guarantees"),
        ("auto.offset.reset", "latest", "guarantees"),
        ("bootstrap.servers", "hunter2", "kafka.bootstrap_servers"),
        ("sasl.pasword", "hunter2", "not a librdkafka option"),
        ("sasl.jaas.config", "hunter2", "not a librdkafka option"),
        ("security.protocol", "hunter2", "value"),
        ("linger.ms", "hunter2", "value"),
        ("error_cb", "hunter2", "value"),
        ("session.timeout.ms", 6000, "set on the broker"),
    ],
)
def test_a_bad_option_is_named_without_its_value(name, value, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        KafkaBroker(Settings(kafka={"options": {name: value}, "group_protocol": "consumer"}))
    assert name in str(refusal.value)
    assert str(value) not in str(refusal.value)


def test_options_reach_every_client_and_secrets_reach_no_message():
    given = {"security.protocol": "SASL_SSL", "sasl.password": "hunter2", "acks": "all", "linger.ms": 3}
    options = Options(Settings(kafka={"options": given}))
    for config in (options.admin(), options.producer(), options.consumer("group")):
        assert given.items() <= config.items()
    assert options.describe(KafkaError(KafkaError._AUTHENTICATION, "bad hunter2")) == "bad ***"
