"""Folders that appear whole or not at all."""

import contextlib
import logging
import uuid
from collections.abc import Iterator

from yarn_bootstrap import storage


def hidden_name(folder: str) -> str:
    """A new name in `folder`, which Spark, Hive and this package pass over."""
    return storage.join(folder, f".unfinished-{uuid.uuid4().hex}")


@contextlib.contextmanager
def staging(folder: str) -> Iterator[str]:
    """A new hidden folder inside `folder`. Whatever has not been renamed out of it is removed at the end."""
    stage = hidden_name(folder)
    try:
        storage.makedirs(stage)
        yield stage
    finally:
        try:
            if storage.stat(stage):
                storage.remove(stage, recursive=True)
        except OSError as error:
            logging.warning("the unfinished folder %s is left behind: %s", stage, error)
