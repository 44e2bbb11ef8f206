"""How a worker's gradients reach the variables: one rule for each value of `--update`."""
