"""What a run has left beside its record: its history, and what a page can be made of."""

import logging

from yarn_bootstrap import storage
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.protocol.status import LIVE_STATES, Status
from yarn_bootstrap.rundir import history, logs, record
from yarn_bootstrap.ui import page


def _logs_of(status: Status) -> str | None:
    uri = record.locate(status["ckp_dir"], status["id"]) if status["ckp_dir"] else None
    return uri and logs.folder_of(uri)


def points_of(status: Status) -> list[history.Point]:
    return history.read(folder) if (folder := _logs_of(status)) else []


def with_page(status: Status) -> Status:
    """A run whose supervisor was killed has saved no page, so that is made now."""
    if status["state"] in LIVE_STATES or status["page"] or not status["ckp_dir"]:
        return status
    try:
        if storage.stat(uri := page.uri_of(status)):
            return status | {"page": uri}
        if folder := _logs_of(status):
            return status | {"page": page.save(status, history.read(folder), logs.saved_tails(folder))}
    except (BootstrapError, OSError) as error:
        logging.warning("cannot make a page of %s: %s", status["id"], error)
    return status
