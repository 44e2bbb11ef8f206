"""The barrier of synchronous training. Pure logic.

In each round the workers leave their gradients on the ps and arrive here. When all have, or a quorum, one of them is
chosen to apply the weighted mean. Nothing is counted before it has arrived, so a worker may be lost at any point.
"""

from yarn_bootstrap.protocol.coordinator import Members, Round
from yarn_bootstrap.supervisor.coordinator.progress import Progress


class Barrier:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._idle: set[int] = set()
        self._number = self._step = 0
        self._arrived: dict[int, int] = {}  # rows, by worker
        self._closed: dict[int, int] = {}  # the same, for the round that is being applied
        self._applier: int | None = None
        self._released: dict[int, bool] = {}  # whether its gradients counted

    def set_idle(self, caller: int) -> None:
        self._idle.add(caller)

    def set_busy(self, caller: int) -> None:
        self._idle.discard(caller)

    def members(self, caller: int) -> Members:
        present = self._progress.workers
        return {"present": list(present), "idle": list(self._idle & present), "most": self._progress.most_workers}

    def wake_all(self) -> None:
        """There may be work for all again. One that finds none says so anew."""
        self._idle.clear()

    def arrive(self, caller: int, began_in: int | None, rows: int, quorum: int | None) -> Round | None:
        self._idle.discard(caller)
        # A backup's gradients are no less stale once the other workers have finished.
        has_backups = quorum and quorum < self._progress.most_workers
        if has_backups and (self._closed or began_in not in (None, self._number)):
            self._released[caller] = False
        else:
            self._arrived[caller] = rows
        return self.await_round(caller, quorum)

    def await_round(self, caller: int, quorum: int | None) -> Round | None:
        if caller not in (present := self._progress.workers):
            return None
        if self._applier not in present:
            self._applier = None  # if it was lost halfway, a part of this step lands twice
        if self._closed and self._applier is None:
            self._applier = caller
        elif not self._closed and caller in self._released:
            return {"round": self._number, "step": self._step, "counted": self._released.pop(caller)}
        elif not self._closed:
            absent = present - self._idle - self._arrived.keys()
            if not absent or (quorum and len(self._arrived) >= quorum):
                self._closed, self._arrived, self._applier = self._arrived, {}, caller
        return {"parts": sorted(self._closed.items())} if self._closed and self._applier == caller else None

    def applied(self, caller: int, step: int, quorum: int | None) -> Round | None:
        self._released |= dict.fromkeys(self._closed, True)
        self._number, self._step, self._closed, self._applier = self._number + 1, step, {}, None
        return self.await_round(caller, quorum)
