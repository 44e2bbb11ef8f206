"""Embedding tables over raw ids, as a worker sees them. `ps/embedding` holds their rows."""
