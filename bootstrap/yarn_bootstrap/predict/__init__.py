"""Scoring data with a SavedModel, as a run of its own with workers and no ps."""
