"""The barrier of synchronous training. Pure logic.

In each round the workers leave their gradients on the ps and arrive here. When all have, or a quorum, one of them is
chosen to apply the weighted mean. Nothing is counted before it has arrived, so a worker may be lost at any point.
"""

from collections.abc import Collection
from typing import Any


class Barrier:
    def __init__(self) -> None:
        self.idle: set[int] = set()  # workers that have run out of data, and are not waited for
        self._number = self._step = 0
        self._arrived: dict[int, int] = {}  # rows, by worker
        self._closed: dict[int, int] = {}  # the same, for the round that is being applied
        self._applier: int | None = None
        self._released: dict[int, bool] = {}  # whether its gradients counted

    def arrive(self, worker: int, began_in: int | None, rows: int, has_backups: bool) -> None:
        self.idle.discard(worker)
        if has_backups and (self._closed or began_in not in (None, self._number)):
            self._released[worker] = False
        else:
            self._arrived[worker] = rows

    def poll(self, worker: int, present: Collection[int], quorum: int | None) -> dict[str, Any] | None:
        """None: wait on. With `parts`: apply them, and call `applied`. Otherwise the worker may go on."""
        if self._applier not in present:
            self._applier = None  # if it was lost halfway, a part of this step lands twice
        if self._closed and self._applier is None:
            self._applier = worker
        elif not self._closed and worker in self._released:
            return {"round": self._number, "step": self._step, "counted": self._released.pop(worker)}
        elif not self._closed:
            absent = set(present) - self.idle - self._arrived.keys()
            if not absent or (quorum and len(self._arrived) >= quorum):
                self._closed, self._arrived, self._applier = self._arrived, {}, worker
        return {"parts": sorted(self._closed.items())} if self._closed and self._applier == worker else None

    def applied(self, step: int) -> None:
        self._released |= dict.fromkeys(self._closed, True)
        self._number, self._step, self._closed, self._applier = self._number + 1, step, {}, None
