"""Shipping a job's code and its environment. Nothing here imports TensorFlow."""
