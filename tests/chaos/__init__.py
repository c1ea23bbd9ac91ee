"""Real faults on a real cluster (`python -m tests.chaos`), and a soak (`python -m tests.chaos.soak`)."""
