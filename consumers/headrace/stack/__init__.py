"""A local Kafka and MongoDB."""
