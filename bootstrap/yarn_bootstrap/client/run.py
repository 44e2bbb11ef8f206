"""A run that was started earlier, of either kind: asking how it is, and asking things of it."""

import re
import time
from typing import TYPE_CHECKING, Any, Self

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, BootstrapError, ClusterError, UsageError
from yarn_bootstrap.protocol import messages, rpc
from yarn_bootstrap.protocol.status import Status, blank
from yarn_bootstrap.protocol.store import RemoteStore, Store
from yarn_bootstrap.rundir import name_claims, record
from yarn_bootstrap.storage import hadoop_conf, uris

if TYPE_CHECKING:
    from yarn_bootstrap.client.yarn.driver import Driver

ENDING_SECONDS = 90  # for YARN to finish an application whose record says that it is over


class Forgotten(UsageError):
    """YARN does not know the application, or no longer."""


def entry_of(run_id: str, name: str = "", ckp_dir: str | None = None) -> registry.Entry:
    """Of an application that may have been submitted from elsewhere."""
    known = next((entry for entry in registry.entries() if entry.id == run_id), None)
    entry = known or registry.Entry(run_id, name, holds_name=bool(name), submitted_here=False)
    entry.ckp_dir = entry.ckp_dir or ckp_dir
    return entry


def _holder_of(name: str) -> registry.Entry | None:
    claim = name_claims.newest(name) if hadoop_conf.default_fs().startswith(uris.HADOOP_SCHEMES) else None
    held = claim and claim.run()
    return entry_of(held["id"], name, held["ckp_dir"]) if held and held["id"] else None


def find(run: str) -> "Run":
    """By id, by name (the newest), or by checkpoint directory."""
    entry = next((entry for entry in registry.entries() if run in (entry.id, entry.name)), None)
    if entry is None and re.fullmatch(r"application_\d+_\d+", run):
        entry = entry_of(run)
    if entry is None and run and (found := record.find(storage.qualify(run, on_cluster=False))):
        address = "" if found["id"].startswith("application_") else found["supervisor"]["address"]
        entry = registry.Entry(found["id"], found["name"], address, storage.qualify(run, on_cluster=False))
        entry.submitted_here = not entry.on_yarn
    if entry is None or (entry.holds_name and run == entry.name):
        entry = _holder_of(run) or entry
    if entry is None:
        raise UsageError(
            f"no run has the id, name or checkpoint directory {run!r}. To list them: yarn-bootstrap status"
        )
    return Run(entry)


class Run:
    """Asks the run's store while it lives, then its record, and starts a JVM to ask YARN only if neither knows."""

    def __init__(self, entry: registry.Entry, driver: "Driver | None" = None) -> None:
        self.entry = entry
        self._driver, self._owns_driver = driver, driver is None
        self._connected: tuple[str, Store] | None = None
        self._last = blank(entry.id, name=entry.name, ckp_dir=entry.ckp_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._driver and self._owns_driver:
            self._driver.__exit__()

    def status(self) -> Status:
        status = self._live() if self.entry.state in record.LIVE_STATES else None
        if status is None:
            recorded = self._recorded()
            self._last = recorded or self._last
            if recorded and recorded["state"] not in record.LIVE_STATES:
                status = recorded
            elif self.entry.on_yarn:
                status = self._ask_yarn()
            elif recorded and record.is_live(recorded):
                status = recorded
            else:
                status = self._ended("failed", ClusterError.exit_code, "the process that supervised it is gone")
        self._last = status
        self.entry.update(state=status["state"], ckp_dir=status["ckp_dir"], name=status["name"] or "")
        return status

    def quick_state(self) -> str:
        """For a list, which starts no JVM: "unknown" if only YARN could tell."""
        if self.entry.state not in record.LIVE_STATES:
            return self.entry.state
        if not self.entry.on_yarn:
            return self.status()["state"]
        found = self._live() or self._recorded()
        return found["state"] if found and (found["state"] not in record.LIVE_STATES or self._live()) else "unknown"

    def _recorded(self) -> Status | None:
        return record.find(self.entry.ckp_dir, self.entry.id) if self.entry.ckp_dir else None

    def request(self, key: str, value: Any) -> bool:
        """Leave a request for the supervisor. False if there is none to take it just now."""
        try:
            store = self._store()
            if store:
                store.put(key, value)
        except rpc.Unreachable:
            return False
        return store is not None

    def ask_to_stop(self, why: str = "") -> None:
        """Call it until the run is over: a new application master has forgotten earlier requests."""
        if self.request(messages.STOP_KEY, why or True):
            return
        if not self.entry.on_yarn:
            if self.status()["state"] in record.LIVE_STATES:
                raise UsageError(f"{self.entry.id} was not started by `run` on this machine. Send a task SIGTERM.")
        elif self.status()["state"] == "pending" and not self.request(messages.STOP_KEY, why or True):
            self.kill()  # it has no master yet, and nothing to save

    def kill(self) -> None:
        self._started_driver().kill(self.entry.id)

    def await_yarn(self) -> None:
        """YARN retries an application that did not succeed, and that attempt only repeats the verdict."""
        deadline = time.monotonic() + ENDING_SECONDS
        while self._driver and str(self._report().final_status) == "UNDEFINED":
            if time.monotonic() > deadline:
                return self.kill()
            time.sleep(0.25)

    def _store(self) -> Store | None:
        address = self.entry.address
        if address and (not self._connected or self._connected[0] != address):
            if self.entry.on_yarn:
                from yarn_bootstrap.protocol.skein_app import Application, SkeinStore

                self._connected = address, SkeinStore(Application(address, self.entry.id, self._security()))
            else:
                self._connected = address, RemoteStore(address)
        return self._connected[1] if address and self._connected else None

    def _live(self) -> Status | None:
        """None if the store is gone, or if another run's has its address now."""
        try:
            store = self._store()
            status = store and (store.get(messages.STATUS_KEY) or self._last)
            status = status and blank(None) | status  # its master may be of an earlier release
        except rpc.Unreachable:
            return None
        return status if status and status["id"] == self.entry.id else None

    def _security(self) -> Any:
        """Skein keeps a live application's certificate in its owner's home on HDFS. None stands for our own."""
        import skein

        if self.entry.submitted_here:
            return None
        stem = storage.qualify(f".skein/{self.entry.id}/.skein", on_cluster=True)
        try:
            return skein.Security(None, None, storage.read_bytes(f"{stem}.crt"), storage.read_bytes(f"{stem}.pem"))
        except FileNotFoundError:
            return None  # it is over, or another user's

    def _started_driver(self) -> "Driver":
        from yarn_bootstrap.client.yarn.driver import Driver

        self._driver = self._driver or Driver()
        return self._driver

    def _report(self) -> Any:
        client = self._started_driver().client
        try:
            return client.application_report(self.entry.id)
        except UsageError as error:
            raise Forgotten(f"YARN does not know {self.entry.id}, or no longer: {error}") from error

    def _ask_yarn(self) -> Status:
        from yarn_bootstrap.client.yarn import spec
        from yarn_bootstrap.protocol import skein_app

        report = self._report()
        self._last["name"] = report.name
        final, text = str(report.final_status), report.diagnostics.strip()
        if final == "UNDEFINED":
            self.entry.update(address=f"{report.host}:{report.port}" if str(report.state) == "RUNNING" else "")
            return self._live() or self._last
        if skein_app.CHECKPOINTS_LINE in text:
            ckp_dir = text.rpartition(skein_app.CHECKPOINTS_LINE)[2].partition("\n")[0]
            recorded = record.find(ckp_dir, self.entry.id)
            if recorded and recorded["state"] not in record.LIVE_STATES:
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

    def _ended(self, state: str, exit_code: int, error: str | None) -> Status:
        """The last status that we know, of a run that could not record its own end."""
        tasks = [task | {"state": "ended"} for task in self._last["tasks"]]
        ending = {"state": state, "exit_code": exit_code, "error": error, "page": None, "tensorboard": None}
        return self._last | ending | {"tasks": tasks}
