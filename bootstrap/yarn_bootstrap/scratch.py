"""Temporary folders on local disk. One whose process was killed is removed when the next is made."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX, LOCK = "yarn-bootstrap-", ".scratch-lock"


@contextlib.contextmanager
def folder(parent: Path | None = None, prefix: str = PREFIX) -> Iterator[Path]:
    """Only this user can open it."""
    parent = Path(parent or tempfile.gettempdir())
    for lock in parent.glob(f"{prefix}*/{LOCK}"):
        _remove_if_abandoned(lock)
    made = parent / f"{prefix}{secrets.token_urlsafe(6)}"  # not by mkdtemp, whose name an interrupt can lose
    with contextlib.ExitStack() as stack:
        try:
            made.mkdir(mode=0o700)
            held = stack.enter_context((made / f"{LOCK}.new").open("w"))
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
    """The lock goes last, so that another process can finish what this one does not."""
    try:
        for entry in made.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != LOCK:
                entry.unlink(missing_ok=True)
        shutil.rmtree(made)
    except FileNotFoundError:
        return
    except OSError as error:
        logging.warning("the temporary folder %s is left behind: %s", made, error)
