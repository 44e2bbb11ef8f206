"""Asks how a run is, and leaves requests for it."""

from collections.abc import Callable
from typing import Any, TypeVar

from yarn_bootstrap.client import registry
from yarn_bootstrap.errors import STOPPED_EXIT_CODE, ClusterError, UsageError
from yarn_bootstrap.protocol import messages, rpc
from yarn_bootstrap.protocol.status import LIVE_STATES, Status, blank
from yarn_bootstrap.protocol.store import Store, connect_store
from yarn_bootstrap.rundir import record

T = TypeVar("T")


class Forgotten(UsageError):
    """YARN does not know the application, or no longer."""


class Connection:
    """To a run on this machine. It asks the run's store while that lives, and then its record."""

    def __init__(self, entry: registry.Entry) -> None:
        self.entry = entry
        self._connected: tuple[str, Store] | None = None
        self._last = blank(entry.id, name=entry.name, ckp_dir=entry.ckp_dir)

    def status(self) -> Status:
        status = self._live() if self.entry.state in LIVE_STATES else None
        if status is None:
            recorded = self._recorded()
            self._last = recorded or self._last
            status = recorded if recorded and recorded["state"] not in LIVE_STATES else self._last_resort(recorded)
        self._last = status
        self.entry.update(state=status["state"], ckp_dir=status["ckp_dir"], name=status["name"] or "")
        return status

    def quick_state(self) -> str:
        """For a list of many runs."""
        return self.status()["state"] if self.entry.state in LIVE_STATES else self.entry.state

    def request(self, key: str, value: Any) -> bool:
        """Leave a request for the supervisor. False if there is none to take it just now."""

        def put(store: Store) -> bool:
            store.put(key, value)
            return True

        return bool(self._ask_store(put))

    def ask_to_stop(self, why: str = "") -> None:
        """Call it until the run is over: a new application master has forgotten earlier requests."""
        if not self.request(messages.STOP_KEY, why or True) and self.status()["state"] in LIVE_STATES:
            raise UsageError(f"{self.entry.id} was not started by `run` on this machine. Send a task SIGTERM.")

    def kill(self) -> None:
        """End it with no checkpoint."""
        self.request(messages.KILL_KEY, True)

    def await_end(self) -> None:
        """Once its status says that it is over: wait for whoever ran it to know that too."""

    def _connect(self, address: str) -> Store:
        return connect_store(address)

    def _ask_store(self, ask: Callable[[Store], T]) -> T | None:
        """None if it does not answer."""
        if not (address := self.entry.address):
            return None
        if not (connected := self._connected) or connected[0] != address:
            connected = self._connected = address, self._connect(address)
        try:
            return ask(connected[1])
        except rpc.Unreachable:
            return None

    def _live(self) -> Status | None:
        """None if the store is gone, or if another run's has its address now."""
        found = self._ask_store(lambda store: store.get(messages.STATUS_KEY) or self._last)
        return blank(None, **found) if found and found["id"] == self.entry.id else None  # of any release

    def _recorded(self) -> Status | None:
        return record.find(self.entry.ckp_dir, self.entry.id) if self.entry.ckp_dir else None

    def _last_resort(self, recorded: Status | None) -> Status:
        """The store does not answer, and no record says that the run is over."""
        if self.entry.last_status.exists():
            return record.read(str(self.entry.last_status))
        if recorded and record.is_live(recorded):
            return recorded
        if self.entry.state in ("succeeded", "stopped"):  # its record was deleted
            return self._ended(self.entry.state, STOPPED_EXIT_CODE * (self.entry.state == "stopped"), None)
        return self._ended("failed", ClusterError.exit_code, "the process that supervised it is gone")

    def _ended(self, state: str, exit_code: int, error: str | None) -> Status:
        """The last status that we know, of a run that could not record its own end."""
        tasks = [task | {"state": "ended"} for task in self._last["tasks"]]
        ending: dict[str, Any] = {"state": state, "exit_code": exit_code, "error": error, "tasks": tasks}
        ending |= dict.fromkeys(("page", "tensorboard", "stall", "seconds_left", "activity"))
        return blank(None, **{**self._last, **ending, "ended": self._last.get("updated")})
