"""All MongoDB access."""
