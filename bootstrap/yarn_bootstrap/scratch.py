"""Temporary folders on local disk. One whose process was killed is removed when the next is made."""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX, LOCK = "yarn-bootstrap-", ".scratch-lock"


@contextlib.contextmanager
def folder(parent: Path | None = None, prefix: str = PREFIX) -> Iterator[Path]:
    """Only this user can open it."""
    for lock in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/{LOCK}"):
        _remove_if_abandoned(lock)
    made = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with (made / f"{LOCK}.new").open("w") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX)
            Path(held.name).rename(made / LOCK)  # only now, so that nobody finds it free
            yield made
        finally:
            _remove(made)


def _remove_if_abandoned(lock: Path) -> None:
    # Either its process still holds the lock, or another has just removed it, or it is another user's.
    with contextlib.suppress(BlockingIOError, FileNotFoundError, PermissionError):
        if lock.parent.lstat().st_uid == os.geteuid():
            with lock.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(lock.parent)


def _remove(made: Path) -> None:
    try:
        shutil.rmtree(made)
    except FileNotFoundError:
        return
    except OSError as error:
        logging.warning("the temporary folder %s is left behind: %s", made, error)
