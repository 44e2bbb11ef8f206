"""Distributed TensorFlow on Hadoop YARN."""
