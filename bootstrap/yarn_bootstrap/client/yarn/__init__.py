"""Submitting a run to YARN."""
