"""`hdfs://` inside TensorFlow: a file system plugin whose C part calls back into this package."""

import threading

__all__ = ["register"]

_lock = threading.Lock()
_registered = False


def register() -> None:
    """Give this process's TensorFlow `hdfs://` and `viewfs://`.

    Imports TensorFlow. Idempotent. Starts no thread and opens no connection, so the process can still fork.
    """
    global _registered
    with _lock:
        if not _registered:
            from yarn_bootstrap.storage.plugin import bridge

            bridge.install()
            _registered = True
