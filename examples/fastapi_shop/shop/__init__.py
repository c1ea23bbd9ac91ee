"""A shop whose orders are Headrace workflows."""
