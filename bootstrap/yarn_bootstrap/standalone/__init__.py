"""A job that was started directly, with no `run` or `submit`."""
