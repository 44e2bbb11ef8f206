"""Holds only the module that clients of every release ask a node to run."""
