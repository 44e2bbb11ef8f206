"""A run that was started earlier, of either kind: asking how it is, and asking things of it."""

import re
import time
from typing import TYPE_CHECKING, Any, Self

from yarn_bootstrap import storage
from yarn_bootstrap.cluster import messages, record, rpc
from yarn_bootstrap.cluster.status import Status, blank
from yarn_bootstrap.cluster.store import RemoteStore, Store
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, BootstrapError, ClusterError, UsageError
from yarn_bootstrap.launch import registry

if TYPE_CHECKING:
    from yarn_bootstrap.launch.driver import Driver

ENDING_SECONDS = 90  # for YARN to finish an application whose record says that it is over


def find(run: str) -> "Run":
    """By id, by name (the newest), or by checkpoint directory."""
    entry = next((entry for entry in registry.entries() if run in (entry.id, entry.name)), None)
    if entry is None and re.fullmatch(r"application_\d+_\d+", run):
        entry = registry.Entry(run)
    if entry is None and run and (found := record.find(storage.qualify(run, on_cluster=False))):
        address = "" if found["id"].startswith("application_") else found["supervisor"]["address"]
        entry = registry.Entry(found["id"], found["name"], address, storage.qualify(run, on_cluster=False))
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

    def ask_to_stop(self) -> None:
        """Call it until the run is over: a new application master has forgotten earlier requests."""
        if self.request(messages.STOP_KEY, True):
            return
        if not self.entry.on_yarn:
            if self.status()["state"] in record.LIVE_STATES:
                raise UsageError(f"{self.entry.id} was not started by `run` on this machine. Send a task SIGTERM.")
        elif self.status()["state"] == "pending" and not self.request(messages.STOP_KEY, True):
            self.kill()  # it has no master yet, and nothing to save

    def kill(self) -> None:
        self._yarn().kill_application(self.entry.id)

    def await_yarn(self) -> None:
        """YARN retries an application that did not succeed, and that attempt only repeats the verdict."""
        deadline = time.monotonic() + ENDING_SECONDS
        while str(self._yarn().application_report(self.entry.id).final_status) == "UNDEFINED":
            if time.monotonic() > deadline:
                return self.kill()
            time.sleep(0.25)

    def _store(self) -> Store | None:
        address = self.entry.address
        if address and (not self._connected or self._connected[0] != address):
            if self.entry.on_yarn:
                from yarn_bootstrap.cluster.application import Application, SkeinStore

                self._connected = address, SkeinStore(Application(address, self.entry.id))
            else:
                self._connected = address, RemoteStore(address)
        return self._connected[1] if address and self._connected else None

    def _live(self) -> Status | None:
        """None if the store is gone, or if another run's has its address now."""
        try:
            store = self._store()
            status = store and (store.get(messages.STATUS_KEY) or self._last)
        except rpc.Unreachable:
            return None
        return status if status and status["id"] == self.entry.id else None

    def _yarn(self) -> Any:
        from yarn_bootstrap.launch.driver import Driver

        self._driver = self._driver or Driver()
        return self._driver.client

    def _ask_yarn(self) -> Status:
        from yarn_bootstrap.launch import master, spec

        report = self._yarn().application_report(self.entry.id)
        self._last["name"] = report.name
        final, text = str(report.final_status), report.diagnostics.strip()
        if final == "UNDEFINED":
            self.entry.update(address=f"{report.host}:{report.port}" if str(report.state) == "RUNNING" else "")
            return self._live() or self._last
        if master.CHECKPOINTS_LINE in text:
            ckp_dir = text.rpartition(master.CHECKPOINTS_LINE)[2].partition("\n")[0]
            recorded = record.find(ckp_dir, self.entry.id)
            if recorded and recorded["state"] not in record.LIVE_STATES:
                return recorded
        if final == "SUCCEEDED":
            return self._ended("succeeded", 0, None)
        if final == "KILLED":
            return self._ended("stopped", STOPPED_EXIT_CODE, None)
        python = self.entry.python or "the Python that its script names"
        if f"exit code {spec.NO_PYTHON}," in text:
            return self._ended("failed", UsageError.exit_code, f"{report.host} has no {python}. Check --env.")
        if f"exit code {spec.NO_PACKAGE}," in text:
            cause = f"{python} on {report.host} cannot import yarn_bootstrap. Install it there, or leave out --env."
            return self._ended("failed", UsageError.exit_code, cause)
        by_yarn = re.match(r"Application |Failure in |Unexpected error", text)
        code = ClusterError.exit_code if by_yarn else BootstrapError.exit_code
        return self._ended(
            "failed", code, f"{text}\n  See: yarn logs -applicationId {self.entry.id}" if by_yarn else text
        )

    def _ended(self, state: str, exit_code: int, error: str | None) -> Status:
        """The last status that we know, of a run that could not record its own end."""
        tasks = [task | {"state": "ended"} for task in self._last["tasks"]]
        return self._last | {"state": state, "exit_code": exit_code, "error": error, "tasks": tasks}
