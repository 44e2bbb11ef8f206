"""Finds what a run's tasks have printed."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.client import yarn_logs
from yarn_bootstrap.client.connection import Connection
from yarn_bootstrap.protocol.commands import LogChoice
from yarn_bootstrap.protocol.messages import MASTER
from yarn_bootstrap.protocol.status import LIVE_STATES
from yarn_bootstrap.rundir import logs, record
from yarn_bootstrap.rundir.logs import Line

POLL_SECONDS = 1


def lines(run: Connection, choice: LogChoice) -> Iterator[dict[str, Any]]:
    for line in _all_lines(run, choice.follow):
        if choice.role in (None, line.role) and choice.index in (None, line.task if line.role != MASTER else None):
            values = line._replace(text=line.text.removesuffix("\r"))
            yield dict(zip(("time", "role", "index", "container", "text"), values, strict=True))


def _all_lines(run: Connection, follow: bool) -> Iterator[Line]:
    """With `follow`, until the run is over, which its own deadlines see to."""
    follower = None
    while True:
        status = run.status()  # first: once it says that the run is over, the log is complete
        if not follower and status["ckp_dir"] and (uri := record.locate(status["ckp_dir"], status["id"])):
            follower = logs.Follower(logs.folder_of(uri)) if storage.stat(logs.folder_of(uri)) else None
        yield from follower.new_lines() if follower else ()
        if not follow or status["state"] not in LIVE_STATES:
            break
        time.sleep(POLL_SECONDS)
    if not follower and status["state"] not in LIVE_STATES:
        logging.warning("%s left no log of its own, so tasks are numbered by their containers", run.entry.id)
        yield from yarn_logs.lines(run.entry.id) if run.entry.on_yarn else _from_this_machine(run.entry.logs)


def _from_this_machine(folder: Path) -> Iterator[Line]:
    for path in sorted(folder.glob("*.log")):
        if match := yarn_logs.CONTAINER_LOG.fullmatch(path.name):
            for text in path.read_text(errors="replace").splitlines():
                yield Line(path.stat().st_mtime, match[1], int(match[3]), path.stem, text)
