"""`python -m tests.sharded [pytest arguments]` runs the integration suite through mongos, on two shards."""
