"""Which files make up a table."""
