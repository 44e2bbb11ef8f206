"""Folders that appear whole or not at all, and what a writer that was killed leaves of them."""

import contextlib
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from yarn_bootstrap import storage
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.storage.files import TEMPORARY_NAME

PREFIX = ".unfinished-"  # Spark, Hive and this package pass over such a name
DAY_SECONDS = 24 * 3600
ELSEWHERE_SECONDS = 7 * DAY_SECONDS  # after which a process on another machine counts as ended


def hidden_name(folder: str) -> str:
    return storage.join(folder, PREFIX + uuid.uuid4().hex)


class Stage:
    """A hidden folder in `folder`. It holds the `new` result, the `old` one for a moment, and who its owner is."""

    def __init__(self, folder: str, name: str = "") -> None:
        self.uri = storage.join(folder, PREFIX + name) if name else hidden_name(folder)
        self.new, self._old, self._owner = (storage.join(self.uri, each) for each in ("new", "old", "owner.json"))

    def open(self, dest: str = "", record: str | None = None) -> None:
        """It is for the result `dest`, and belongs to the run of that record, or else to this process."""
        owner = {"record": record} if record else {"machine": _machine(), "process": _process(os.getpid())}
        storage.write_bytes(self._owner, json.dumps(owner | {"dest": storage.name(dest)}).encode(), overwrite=True)

    def publish(self, dest: str) -> None:
        """Rename `new`, in place of what is there."""
        if storage.stat(dest):
            storage.rename(dest, self._old)
        storage.rename(self.new, dest)

    def remove(self) -> None:
        """If its owner ended between the two renames, the earlier result comes back."""
        if storage.stat(self._old):
            dest = storage.join(storage.parent(self.uri), storage.name(self._read_owner()["dest"]))
            if not storage.stat(dest):
                storage.rename(self._old, dest)
        if storage.stat(self.uri):
            storage.remove(self.uri, recursive=True)

    def _read_owner(self) -> Mapping[str, str]:
        return json.loads(storage.read_bytes(self._owner))

    def is_abandoned(self, is_over: Callable[[str], bool]) -> bool:
        """One that names no owner never is: it may be the only copy of an earlier result."""
        if not (entry := storage.stat(self._owner)):
            return False
        if "record" in (owner := self._read_owner()):
            return is_over(owner["record"])
        if owner["machine"] != _machine():
            return time.time() - entry.mtime > ELSEWHERE_SECONDS
        return _process(int(owner["process"].split()[0])) != owner["process"]


def _machine() -> str:
    return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()} {os.geteuid()}"


def _process(pid: int) -> str:
    """Its id and when it began, since an id comes round again. Empty if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if fields[0] == "Z" else f"{pid} {fields[19]}"


@contextlib.contextmanager
def _tidying(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        return  # another has removed it just now
    except (OSError, ValueError, KeyError, BootstrapError) as error:
        logging.warning("what is unfinished in %s is left behind: %s", what, error)


def sweep(folder: str, is_over: Callable[[str], bool] = lambda record: False) -> None:
    """Remove the stages whose owners have ended. `is_over` says that of a run, by the URI of its record."""
    with _tidying(folder):
        for entry in storage.listdir(folder):
            if entry.is_dir and (name := storage.name(entry.uri)).startswith(PREFIX):
                with _tidying(entry.uri):
                    if (stage := Stage(folder, name.removeprefix(PREFIX))).is_abandoned(is_over):
                        stage.remove()


def remove_temporary_files(folder: str, older_than: float) -> None:
    """Those that `write_bytes` and `upload` had yet to rename when they were killed."""
    with _tidying(folder):
        for entry in storage.listdir(folder, missing_ok=True):
            if TEMPORARY_NAME.fullmatch(storage.name(entry.uri)) and time.time() - entry.mtime >= older_than:
                storage.remove(entry.uri)


@contextlib.contextmanager
def staging(folder: str, dest: str = "") -> Iterator[Stage]:
    """A stage of this process, with `new` made. Whatever has not been renamed out of it is removed at the end."""
    stage = Stage(folder)
    try:
        stage.open(dest)
        sweep(folder)
        storage.makedirs(stage.new)
        yield stage
    finally:
        with _tidying(stage.uri):
            stage.remove()
