"""Decisions without I/O or a clock."""
