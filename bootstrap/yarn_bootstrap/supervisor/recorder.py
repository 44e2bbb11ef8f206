"""Keeps what a person looks at afterwards: a run's log, its history and its page. It never holds up the supervisor."""

import logging
import threading
import time

from yarn_bootstrap import storage
from yarn_bootstrap.protocol.status import Status, blank, events
from yarn_bootstrap.rundir import history, logs
from yarn_bootstrap.rundir.logs import MASTER
from yarn_bootstrap.storage import documents
from yarn_bootstrap.ui import page

LOG_SECONDS, HISTORY_SECONDS = 2, 10
WAIT_SECONDS = 120


class Recorder:
    def __init__(self, lines: logs.RunLog) -> None:
        self._log, self._history = lines, history.History()
        self._status = blank(None)
        self._said: set[str] = set()
        self._folder: str | None = None
        self._over = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="chronicle", daemon=True)

    def open(self, record_uri: str) -> None:
        self._folder = logs.folder_of(record_uri)
        self._saver.start()
        if storage.stat(uri := storage.join(self._folder, history.FILE)):  # an earlier application master's
            self._history.points = documents.read(uri, history.VERSION)["points"]

    def add(self, status: Status, last: bool = False) -> None:
        self._status = status
        self._history.add(status, time.time(), last)
        news = [text for text in events(status) if text not in self._said]
        self._said.update(news)
        if last:
            news += [*(status["error"] or "").splitlines(), f"the run has {status['state']}"]
        self._log.add(MASTER, 0, MASTER, news)

    def page(self, live: bool = True) -> str:
        return page.render(self._status, self._history.points, self._log.tails(), live)

    def _keep_saving(self) -> None:
        saved: list[history.Point] = []
        saved_at = 0.0
        while self._folder and not self._over.wait(LOG_SECONDS):
            try:
                self._log.save(self._folder)
                if self._history.points != saved and time.monotonic() - saved_at > HISTORY_SECONDS:
                    saved, saved_at = self._save_history(self._folder), time.monotonic()
            except OSError as error:
                logging.warning("cannot save the run's log, and will try again: %s", error)

    def _save_history(self, folder: str) -> list[history.Point]:
        points = self._history.points
        documents.write(storage.join(folder, history.FILE), history.VERSION, {"points": points})
        return points

    def close(self, status: Status) -> str | None:
        """Returns the URI of the page."""
        self._over.set()
        if not self._folder:
            return None
        self._saver.join(WAIT_SECONDS)
        self.add(status, last=True)
        self._log.save(self._folder)
        self._save_history(self._folder)
        uri = storage.join(status["ckp_dir"], f"{status['id']}.html")
        storage.write_bytes(uri, self.page(live=False).encode(errors="replace"), overwrite=True)
        return uri
