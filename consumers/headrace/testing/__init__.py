"""Run workflows on the real engine with no services."""
