"""What the `data` commands do."""
