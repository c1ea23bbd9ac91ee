"""All Kafka access."""
