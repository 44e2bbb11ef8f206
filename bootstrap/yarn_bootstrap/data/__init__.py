"""Turns files into NumPy columns. It knows of no run and no flag."""
