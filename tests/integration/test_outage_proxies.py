"""Outage tests mean nothing if a client can get round the proxy."""

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from pymongo import MongoClient, timeout
from pymongo.errors import PyMongoError

from tests.support import wait_for


def test_kafka_is_out_of_reach_only_while_its_proxy_is_cut(kafka_proxy):
    kafka = kafka_proxy.settings.kafka
    topic = f"{kafka.topic_prefix}probe"
    options = {"bootstrap.servers": kafka.bootstrap_servers, "log_level": 0, "reconnect.backoff.max.ms": 200}
    admin = AdminClient(options)
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer, errors = Producer(options), []

    def unsent_after(seconds):
        producer.produce(topic, b"x", on_delivery=lambda error, _: errors.append(error))
        return producer.flush(seconds)

    assert unsent_after(60) == 0
    kafka_proxy.cut()
    assert unsent_after(1) == 1
    kafka_proxy.restore()
    assert unsent_after(60) == 0
    assert errors == [None] * 3


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_mongo_is_out_of_reach_only_during_the_fault(mongo_proxy, fault):
    with MongoClient(mongo_proxy.settings.mongo.uri) as client:

        def answers():
            try:
                with timeout(0.6):
                    return client.admin.command("ping")["ok"]
            except PyMongoError:
                return False

        wait_for(answers)
        getattr(mongo_proxy, fault)()
        assert not answers()
        mongo_proxy.restore()
        wait_for(answers)
