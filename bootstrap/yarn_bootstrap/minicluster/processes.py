"""Finds and ends a cluster's processes. They are known by a variable that they were started with.

A stored process id may belong to a stranger by the time that it is used. The variable never does.
"""

import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path

from yarn_bootstrap.waiting import wait_for


def started_with(*prefixes: str) -> list[int]:
    """The live processes that have an environment entry, NAME=VALUE, which starts with one of `prefixes`."""
    wanted = [b"\0" + os.fsencode(prefix) for prefix in prefixes]
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # gone, or not ours
            entries = b"\0" + (folder / "environ").read_bytes()
            if any(prefix in entries for prefix in wanted):
                found.append(int(folder.name))
    return sorted(found)


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def end(*prefixes: str) -> None:
    """Kill those processes, and whatever they start meanwhile. Blocks until none is left."""

    def none_left() -> bool:
        pids = started_with(*prefixes)
        send(pids, signal.SIGKILL)
        return not pids

    wait_for(lambda: f"processes {started_with(*prefixes)} to end", none_left, 30)
