"""Limits on steps: asking for permits, waiting in turn, and reporting their use."""
