"""The ps's side of the exchange, and the wire that leads there."""
