"""Asks how a run on YARN is. A JVM is started to ask YARN itself only if neither the run nor its record knows."""

import re
import time
from typing import Any

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry
from yarn_bootstrap.client.connection import Connection
from yarn_bootstrap.client.yarn import spec
from yarn_bootstrap.client.yarn.driver import Driver, shared
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, BootstrapError, ClusterError, UsageError
from yarn_bootstrap.protocol.messages import STOP_KEY
from yarn_bootstrap.protocol.skein_app import CHECKPOINTS_LINE, Application, SkeinStore
from yarn_bootstrap.protocol.status import LIVE_STATES, Status
from yarn_bootstrap.protocol.store import Store
from yarn_bootstrap.rundir import record

ENDING_SECONDS = 90  # for YARN to finish an application whose record says that it is over


class Forgotten(UsageError):
    """YARN does not know the application, or no longer."""


class YarnConnection(Connection):
    def __init__(self, entry: registry.Entry, driver: Driver | None = None) -> None:
        super().__init__(entry)
        self._driver = driver  # held, so that its JVM lives until the run is over

    def quick_state(self) -> str:
        """It starts no JVM, and says "unknown" if only YARN could tell."""
        if self.entry.state not in LIVE_STATES:
            return self.entry.state
        found = (live := self._live()) or self._recorded()
        return found["state"] if found and (live or found["state"] not in LIVE_STATES) else "unknown"

    def ask_to_stop(self, why: str = "") -> None:
        if self.request(STOP_KEY, why or True):
            return
        if self.status()["state"] == "pending" and not self.request(STOP_KEY, why or True):
            self.kill()  # it has no master yet, and nothing to save

    def kill(self) -> None:
        self._started_driver().kill(self.entry.id)

    def await_end(self) -> None:
        """YARN retries an application that did not succeed, and that attempt only repeats the verdict."""
        deadline = time.monotonic() + ENDING_SECONDS
        while self._driver and str(self._report().final_status) == "UNDEFINED":
            if time.monotonic() > deadline:
                self.kill()
                break
            time.sleep(0.25)
        self._driver = None

    def _connect(self, address: str) -> Store:
        return SkeinStore(Application(address, self.entry.id, self._security()))

    def _security(self) -> Any:
        """Skein keeps a live application's certificate in its owner's home on HDFS. None stands for our own."""
        if self.entry.submitted_here:
            return None
        stem = storage.qualify(f".skein/{self.entry.id}/.skein", on_cluster=True)
        try:
            return skein.Security(None, None, storage.read_bytes(f"{stem}.crt"), storage.read_bytes(f"{stem}.pem"))
        except FileNotFoundError:
            return None  # it is over, or another user's

    def _started_driver(self) -> Driver:
        self._driver = driver = shared()
        return driver

    def _report(self) -> Any:
        client = self._started_driver().client
        try:
            return client.application_report(self.entry.id)
        except UsageError as error:
            raise Forgotten(f"YARN does not know {self.entry.id}, or no longer: {error}") from error

    def _last_resort(self, recorded: Status | None) -> Status:
        report = self._report()
        self._last["name"] = report.name
        final, text = str(report.final_status), report.diagnostics.strip()
        if final == "UNDEFINED":
            self.entry.update(address=f"{report.host}:{report.port}" if str(report.state) == "RUNNING" else "")
            return self._live() or self._last
        if CHECKPOINTS_LINE in text:
            ckp_dir = text.rpartition(CHECKPOINTS_LINE)[2].partition("\n")[0]
            recorded = record.find(ckp_dir, self.entry.id)
            if recorded and recorded["state"] not in LIVE_STATES:
                return recorded
        if final == "SUCCEEDED":
            return self._ended("succeeded", 0, None)
        if final == "KILLED":
            return self._ended("stopped", STOPPED_EXIT_CODE, None)
        python = self.entry.python or "the Python that its script names"
        if cause := spec.explain_exit(text, report.host, python):
            return self._ended("failed", UsageError.exit_code, cause)
        by_yarn = re.match(r"Application |Failure in |Unexpected error", text)
        code = ClusterError.exit_code if by_yarn else BootstrapError.exit_code
        return self._ended("failed", code, f"{text}\n  See: yarn-bootstrap logs {self.entry.id}" if by_yarn else text)
