"""Plain data: messages, runs, journal entries, topics, settings and errors."""
