"""What steps write while they execute: the chunks of streams, and checkpoints."""
