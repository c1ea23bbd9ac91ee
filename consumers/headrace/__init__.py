"""Durable workflows on Apache Kafka and MongoDB."""
