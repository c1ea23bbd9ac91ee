"""The production workers on a virtual clock, an in-memory store and an in-memory broker, under seeded faults."""
