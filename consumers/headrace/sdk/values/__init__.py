"""Python values as JSON, and the *shape* that is stored beside the JSON where that alone would not give them back."""
