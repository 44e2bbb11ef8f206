"""Finding, reading and sharing training data."""
