"""Cuts a training step into the part that a worker computes, and the parts that each ps runs."""
