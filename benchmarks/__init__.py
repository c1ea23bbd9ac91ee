"""Measurements of Headrace, alone and beside its peers. `python -m benchmarks --help` lists them."""
