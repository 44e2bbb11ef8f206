"""Asks how a run on YARN is. A JVM is started to ask YARN itself only if neither the run nor its record knows."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import skein

from yarn_bootstrap.client import registry
from yarn_bootstrap.client.connection import Connection, Forgotten
from yarn_bootstrap.client.yarn import master_exit
from yarn_bootstrap.client.yarn.driver import Driver, shared
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, BootstrapError, ClusterError, UsageError
from yarn_bootstrap.protocol.messages import CKP_DIR_KEY, STOP_KEY
from yarn_bootstrap.protocol.skein_app import CHECKPOINTS_LINE, Application, SkeinStore
from yarn_bootstrap.protocol.status import LIVE_STATES, Status
from yarn_bootstrap.protocol.store import Store
from yarn_bootstrap.rundir import record
from yarn_bootstrap.rundir.staging_dir import StagingDir

ENDING_SECONDS = 90  # for YARN to finish an application whose record says that it is over
REPEAT_SECONDS = 10
SLOW_SECONDS, PAUSE_PER_TRY = 3, 10
OUT_OF_REACH = "its master does not answer this machine, so this is the run's record, which is some seconds old"
T = TypeVar("T")


class YarnConnection(Connection):
    def __init__(self, entry: registry.Entry, driver: Driver | None = None) -> None:
        super().__init__(entry)
        self._driver = driver  # held, so that its JVM lives until the run is over
        self._is_running = False  # as YARN last said
        self._retry_at = 0.0  # until when the master is taken to be out of reach
        self._left: dict[str, tuple[Any, float]] = {}  # each request in the staging directory, and its time

    def quick_state(self) -> str:
        """It starts no JVM, and says "unknown" if only YARN could tell."""
        if self.entry.state not in LIVE_STATES:
            return self.entry.state
        found = (live := self._live()) or self._recorded()
        is_known = found and (live or found["state"] not in LIVE_STATES or record.is_fresh(found))
        return found["state"] if found and is_known else "unknown"

    def request(self, key: str, value: Any) -> bool:
        """Through the staging directory, if YARN says that there is a master, and that does not answer."""
        if super().request(key, value):
            return True
        if self.status()["state"] not in LIVE_STATES:
            return False
        if super().request(key, value):  # its address may be new
            return True
        if self._is_running:
            left, at = self._left.get(key, (None, 0.0))
            if left != value or time.monotonic() - at > REPEAT_SECONDS:
                if not StagingDir(self.entry.id).put(key, value) and str(self._report().final_status) == "UNDEFINED":
                    raise UsageError(
                        f"the master of {self.entry.id} is out of reach, and its staging directory is not in your"
                        " home.\n  Ask as the run's owner. `yarn application -kill` ends it with no checkpoint."
                    )
                self._left[key] = value, time.monotonic()
        return self._is_running

    def ask_to_stop(self, why: str = "") -> None:
        if not self.request(STOP_KEY, why or True) and self._last["state"] == "pending":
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

    def _ask_store(self, ask: Callable[[Store], T]) -> T | None:
        """A firewall that drops packets makes each try last until its deadline, so those are spaced out."""
        if (began := time.monotonic()) < self._retry_at:
            return None
        if (answer := super()._ask_store(ask)) is None and (seconds := time.monotonic() - began) > SLOW_SECONDS:
            self._retry_at = time.monotonic() + PAUSE_PER_TRY * seconds
        return answer

    def _security(self) -> Any:
        """Skein keeps a live application's certificate in its owner's home on HDFS. None stands for our own."""
        if self.entry.submitted_here:
            return None
        certificate, key = map(StagingDir(self.entry.id).read, (".skein.crt", ".skein.pem"))
        return skein.Security(None, None, certificate, key) if certificate and key else None

    def _started_driver(self) -> Driver:
        self._driver = driver = shared()
        return driver

    def _report(self) -> Any:
        client = self._started_driver().client
        try:
            return client.application_report(self.entry.id)
        except UsageError as error:
            raise Forgotten(f"YARN does not know {self.entry.id}, or no longer: {error}") from error

    def _out_of_reach(self, recorded: Status | None) -> Status:
        if not self.entry.ckp_dir:
            self.entry.update(ckp_dir=StagingDir(self.entry.id).get(CKP_DIR_KEY))
            recorded = self._recorded()
        status = recorded or self._last
        if status["state"] not in LIVE_STATES:
            return status
        notes = list(dict.fromkeys([*status["notes"], OUT_OF_REACH]))
        return status | {"notes": notes, "ckp_dir": self.entry.ckp_dir}

    def _last_resort(self, recorded: Status | None) -> Status:
        report = self._report()
        self._last["name"] = report.name
        final, text = str(report.final_status), report.diagnostics.strip()
        self._is_running = str(report.state) == "RUNNING"
        if final == "UNDEFINED":
            self.entry.update(address=f"{report.host}:{report.port}" if self._is_running else "")
            return self._live() or (self._out_of_reach(recorded) if self._is_running else self._last)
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
        if cause := master_exit.explain(report, python):
            return self._ended("failed", cause.exit_code, str(cause))
        by_yarn = re.match(r"Application |Failure in |Unexpected error", text)
        code = ClusterError.exit_code if by_yarn else BootstrapError.exit_code
        return self._ended("failed", code, f"{text}\n  See: yarn-bootstrap logs {self.entry.id}" if by_yarn else text)
