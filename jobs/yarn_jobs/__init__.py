"""The shipped jobs, one to a file, written against the public API only."""
