"""Workflows that tenants write as data: reading, checking and interpreting them. It does no I/O."""
