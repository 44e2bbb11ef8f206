"""The supervisor's service to tasks: it shares out the data, keeps steps in time, and turns away replaced tasks.

These calls are too frequent, and their answers too urgent, to be polled through the store.
"""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from yarn_bootstrap.errors import JobError, Replaced, UsageError
from yarn_bootstrap.protocol.coordinator import Lease, SplitProgress
from yarn_bootstrap.protocol.messages import EVALUATOR, WORKER
from yarn_bootstrap.rundir.logs import RunLog
from yarn_bootstrap.supervisor.coordinator.barrier import Barrier
from yarn_bootstrap.supervisor.coordinator.split_queue import SplitQueue

_CALLS = (
    "confirm",
    "agree_on_files",
    "declare_input",
    "take",
    "acknowledge",
    "position",
    "begin",
    "has_begun",
    "is_closed",
    "leave",
    "close",
    "set_idle",
    "arrive",
    "await_round",
    "applied",
    "saved",
    "newest_checkpoint",
    "is_evaluated",
    "add_addresses",
    "addresses",
)
POLL_SECONDS = 1  # that a call waits at the barrier


class Coordinator:
    """A call names its caller's incarnation first, and raises Replaced unless that task is still wanted."""

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._live: Collection[int] = ()
        self._workers: Collection[int] = ()
        self._evaluators: Collection[int] = ()
        self.files: dict[str, Any] = {}  # fixed for the whole run
        self.hosts_changed = 0
        self._hosts: Collection[str] = ()
        self._addresses: dict[str, set[str]] = {}  # by host
        self.log = RunLog()
        self._generation = 0
        self._reset()

    def _reset(self) -> None:
        self._queues: dict[int, SplitQueue] = {}
        self._left: set[int] = set()
        self._barrier = Barrier()
        self._most_workers = 0  # a backup's gradients are no less stale once the others have finished
        self._newest = "", False
        self._begun = self._closed = False

    def update(self, generation: int, live: Mapping[int, str]) -> None:
        """`live` has the wanted tasks' roles. A new generation has lost the variables, so it forgets the position."""
        with self._lock:
            if generation != self._generation:
                self._reset()
            for gone in set(self._live).difference(live):
                self.leave(gone)
            self._generation, self._live = generation, live
            self._workers = {task for task, role in live.items() if role == WORKER}
            self._most_workers = max(self._most_workers, len(self._workers))
            self._evaluators = {task for task, role in live.items() if role == EVALUATOR}

    def set_hosts(self, hosts: Collection[str]) -> None:
        """Those that hold a slot."""
        with self._lock:
            self.hosts_changed += any(host in self._addresses for host in set(hosts) ^ set(self._hosts))
            self._hosts = hosts

    def fraction(self) -> float | None:
        with self._lock:
            return self._queues[0].fraction if 0 in self._queues else None

    def methods(self, run_id: str) -> dict[str, Callable[..., Any]]:
        """What an rpc.Server serves. By `run_id`, another run learns that this one lives."""
        guarded = {name: self._guard(getattr(self, name)) for name in _CALLS}
        return {**guarded, "run_id": lambda: run_id, "log": self.log.receive}  # a replaced task's last words count

    def _guard(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(caller: int, *args: Any) -> Any:
            with self._lock:
                if caller not in self._live:
                    raise Replaced("this task was given up, and another has taken its place")
                return method(caller, *args)

        return guarded

    def confirm(self, caller: int) -> None:
        """Only the guard."""

    def add_addresses(self, caller: int, host: str, addresses: list[str]) -> None:
        """Say which addresses a host's connections come from."""
        known = self._addresses.setdefault(host, set())
        self.hosts_changed += not known.issuperset(addresses)
        known.update(addresses)

    def addresses(self, caller: int) -> list[str]:
        return sorted({address for host in self._hosts for address in self._addresses.get(host, ())})

    def agree_on_files(self, caller: int, key: str, offer: Any) -> Any:
        """The first listing that any worker offered for this path, or None."""
        return self.files.get(key) if offer is None else self.files.setdefault(key, offer)

    def declare_input(
        self, caller: int, number: int, fingerprint: str, splits: int, epochs: int | None, seed: int
    ) -> None:
        queue = self._queues.setdefault(number, SplitQueue(fingerprint, splits, epochs, seed))
        if queue.fingerprint != fingerprint:
            raise JobError("the workers share their inputs, so each must open the same data, in the same order")

    def take(self, caller: int, number: int, wanted: int, saw_records: bool) -> list[Lease] | None:
        """Splits to read. An empty list means that others hold the rest, and None that all is done."""
        queue = self._queues[number]
        if saw_records:
            queue.saw_records()
        leases = queue.take(caller, wanted, len(self._workers))
        return None if queue.finished else leases

    def acknowledge(
        self, caller: int, number: int, progress: list[tuple[int, SplitProgress | None]], saw_records: bool
    ) -> None:
        if saw_records:
            self._queues[number].saw_records()
        self._queues[number].acknowledge(caller, progress)

    def position(self, caller: int) -> dict[str, Any]:
        return {str(number): queue.position() for number, queue in self._queues.items()}

    def begin(self, caller: int, position: dict[str, Any], afresh: bool) -> bool:
        """The chief has set the variables. Returns whether the data is all trained on already."""
        for number, queue in self._queues.items():
            if not afresh and (saved := position.get(str(number))):
                if saved["fingerprint"] != queue.fingerprint:
                    raise UsageError(
                        "the checkpoint holds a data position in other input files than these.\n"
                        "  Give the same files, use another --ckp_dir, or go on with --reset_data_position."
                    )
                queue.restore(saved)
        self._begun = True
        return bool(self._queues) and all(queue.finished for queue in self._queues.values())

    def has_begun(self, caller: int) -> bool:
        return self._begun

    def is_closed(self, caller: int) -> bool:
        """Whether the chief has begun its last checkpoint, which no step may follow."""
        return self._closed

    def leave(self, caller: int) -> None:
        self._left.add(caller)
        for queue in self._queues.values():
            queue.release(caller)
        self._lock.notify_all()

    def close(self, caller: int) -> bool:
        """End the training for all, if no worker is still at it."""
        self._closed = self._closed or self._left.issuperset(self._workers)
        return self._closed

    def set_idle(self, caller: int) -> None:
        self._barrier.idle.add(caller)
        self._lock.notify_all()

    def arrive(self, caller: int, began_in: int | None, rows: int, quorum: int | None) -> dict[str, Any] | None:
        self._barrier.arrive(caller, began_in, rows, bool(quorum and quorum < self._most_workers))
        return self.await_round(caller, quorum)

    def await_round(self, caller: int, quorum: int | None) -> dict[str, Any] | None:
        def news() -> dict[str, Any] | None:
            present = set(self._workers) - self._left
            return self._barrier.poll(caller, present, quorum) if caller in present else None

        return self._lock.wait_for(news, POLL_SECONDS)

    def applied(self, caller: int, step: int, quorum: int | None) -> dict[str, Any] | None:
        self._barrier.applied(step)
        self._lock.notify_all()
        return self.await_round(caller, quorum)

    def saved(self, caller: int, prefix: str, last: bool) -> None:
        self._newest = prefix, last

    def newest_checkpoint(self, caller: int) -> tuple[str, bool]:
        return self._newest

    def is_evaluated(self, caller: int) -> bool:
        """Whether the evaluator is through with the last checkpoint, or there is none to wait for."""
        return self._left.issuperset(self._evaluators)
