"""The worker: it commits what the engine decides, and only then acts."""
