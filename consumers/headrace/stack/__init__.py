"""A real Kafka and MongoDB on this machine, for development, tests and the demo."""
