"""The `http` step of flows. Only `step.py` and `errors.py` can be imported without httpx."""
