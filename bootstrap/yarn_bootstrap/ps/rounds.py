"""The barrier of `--update sync`, on the ps. A worker's call returns when its round has been applied.

One ps, the leader, decides whose gradients make up each round. The others follow its decisions, so all apply the same.
"""

import collections
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from yarn_bootstrap.errors import Replaced
from yarn_bootstrap.protocol.coordinator import Members

LOOK_SECONDS = 0.05  # that a round waits before the coordinator is asked whether it waits in vain
MEMBERS_SECONDS = 1.0  # for which the coordinator's answer is believed
POLL_SECONDS = 1.0  # that a follower's question waits for a decision
KEPT_DECISIONS = 10_000  # a follower lags by at most one for each worker

Decision: TypeAlias = tuple[bool, list[int]]  # whether these workers' gradients count, as one round, or are dropped


@dataclass
class Arrival:
    worker: int
    load: Any  # for `apply`
    began_in: int | None = None  # the round whose weights it computed with
    quorum: int | None = None
    counted: bool = False
    error: Exception | None = None
    round: int = 0  # that begins as it is released
    released: threading.Event = field(default_factory=threading.Event)


class Rounds:
    """`apply` is called for one round at a time, with its arrivals in the order of their workers."""

    def __init__(
        self, apply: Callable[[list[Arrival]], None], members: Callable[[], Members], decisions: Callable[[int], Any]
    ) -> None:
        """`decisions` calls that method of the leader."""
        self.number = 0
        self._apply, self._ask_members, self._ask_leader = apply, members, decisions
        self._lock = threading.Condition()
        self._arrived: dict[int, Arrival] = {}
        self._present: set[int] = set()
        self._idle: set[int] = set()
        self._most, self._asked_at = 0, 0.0
        self._published = threading.Condition()
        self._decisions: collections.deque[Decision] = collections.deque(maxlen=KEPT_DECISIONS)
        self._decided = 0
        self._is_following = False
        self._late: set[int] = set()  # whose gradients the leader has dropped before they got here

    def lead(self, arrival: Arrival) -> None:
        with self._lock:
            if arrival.worker not in self._present or self._idle or self._is_outdated():
                self._look()
            if arrival.worker not in self._present:
                raise Replaced("this task was given up, and another has taken its place")
            # A backup's gradients are no less stale once the other workers have finished.
            if arrival.quorum and arrival.quorum < self._most and arrival.began_in != self.number:
                self._publish((False, [arrival.worker]))
                return self._release([arrival], counted=False)
            is_first, self._arrived[arrival.worker] = not self._arrived, arrival
            self._close_if_complete(arrival.quorum)
        # The supervisor bounds this wait. Only the first to arrive keeps watch, since there may be a thousand.
        while not arrival.released.wait(LOOK_SECONDS if is_first else None):
            with self._lock:
                if not arrival.released.is_set():
                    self._look()
                    self._close_if_complete(arrival.quorum)

    def _is_outdated(self) -> bool:
        return time.monotonic() - self._asked_at > MEMBERS_SECONDS

    def _look(self) -> None:
        members = self._ask_members()
        self._present, self._idle, self._most = set(members["present"]), set(members["idle"]), members["most"]
        self._asked_at = time.monotonic()

    def _close_if_complete(self, quorum: int | None) -> None:
        if self._present - self._idle <= self._arrived.keys() or (quorum and len(self._arrived) >= quorum):
            self._publish((True, workers := sorted(self._arrived)))
            self._finish([self._arrived.pop(worker) for worker in workers])

    def _finish(self, arrivals: list[Arrival]) -> None:
        self.number += 1
        try:
            self._apply(arrivals)
        except Exception as error:  # noqa: BLE001 (each of the workers gets it)
            return self._release(arrivals, counted=False, error=error)
        self._release(arrivals, counted=True)

    def _release(self, arrivals: list[Arrival], counted: bool, error: Exception | None = None) -> None:
        for arrival in arrivals:
            arrival.counted, arrival.error, arrival.round = counted, error, self.number
            arrival.released.set()

    def _publish(self, decision: Decision) -> None:
        with self._published:
            self._decisions.append(decision)
            self._decided += 1
            self._published.notify_all()

    def decisions(self, known: int) -> list[Decision]:
        """Those after the first so many."""
        with self._published:
            self._published.wait_for(lambda: self._decided > known, POLL_SECONDS)
            return list(itertools.islice(reversed(self._decisions), self._decided - known))[::-1]

    def follow(self, arrival: Arrival) -> None:
        with self._lock:
            if arrival.worker in self._late:
                self._late.remove(arrival.worker)
                return self._release([arrival], counted=False)
            self._arrived[arrival.worker] = arrival
            self._lock.notify_all()
            if not self._is_following:
                self._is_following = True
                threading.Thread(target=self._keep_following, name="rounds", daemon=True).start()
        arrival.released.wait()  # for as long as the leader waits

    def _keep_following(self) -> None:
        try:
            while True:
                for counts, workers in self._ask_leader(self._decided):
                    with self._lock:
                        self._carry_out(counts, workers)
                    self._decided += 1
        except Exception as error:  # noqa: BLE001 (each waiting worker gets it. With none, the run is just ending)
            with self._lock:
                self._release(list(self._arrived.values()), counted=False, error=error)
                self._arrived, self._is_following = {}, False

    def _carry_out(self, counts: bool, workers: list[int]) -> None:
        """A worker that was lost between two ps leaves its step on only some of them."""
        awaited = set(workers) if counts else set()
        while not self._lock.wait_for(lambda: awaited <= self._arrived.keys(), LOOK_SECONDS):
            awaited.intersection_update(self._ask_members()["present"])
        self._late |= set(workers) - self._arrived.keys()
        arrivals = [self._arrived.pop(worker) for worker in workers if worker in self._arrived]
        if counts and arrivals:
            self._finish(arrivals)
        else:
            self._release(arrivals, counted=False)
