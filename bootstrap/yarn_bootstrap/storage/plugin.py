"""`hdfs://` inside TensorFlow."""


def register() -> None:
    """Give this process's TensorFlow `hdfs://`. Idempotent; starts no thread and opens no connection."""
