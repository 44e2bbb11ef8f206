"""Starts one trial's run, or finds it again, and follows it."""

import time
from collections.abc import Callable

from yarn_bootstrap import progress
from yarn_bootstrap.client import lookup, registry, start
from yarn_bootstrap.client.connection import Connection, Forgotten
from yarn_bootstrap.client.follow import follow
from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.client.sweep.plan import Plan
from yarn_bootstrap.client.sweep.trial import Trial
from yarn_bootstrap.errors import BootstrapError, ClusterError
from yarn_bootstrap.protocol.commands import Waiting
from yarn_bootstrap.protocol.status import LIVE_STATES, Status
from yarn_bootstrap.rundir import record


def find_run(trial: Trial) -> tuple[Connection, Status] | None:
    """Also one whose client was killed before it could note the id."""
    for entry in registry.entries() if trial.started else ():
        is_unnoted = not trial.id and entry.name == trial.name and entry.started >= trial.started
        if entry.id == trial.id or (is_unnoted and entry.ckp_dir in (None, trial.ckp_dir)):
            run = lookup.connect(entry)
            break
    else:
        if not (trial.started and record.find(trial.ckp_dir)):
            return None
        run = lookup.find(trial.ckp_dir)
    try:
        return run, run.status()
    except Forgotten:
        return None


class Runner:
    """`begin` is for the main thread, where Ctrl-C arrives, and `follow` for one of its own."""

    def __init__(self, plan: Plan, trial: Trial, lags: Callable[[Trial], bool]) -> None:
        self.trial, self._plan, self._lags = trial, plan, lags
        self._requests, self._was_interrupted = Interrupts(), False
        self._run: Connection | None = None

    def interrupt(self, count: int) -> None:
        """One stops it with a checkpoint, and two kill it."""
        self._was_interrupted, self._requests.count = True, count

    def begin(self, interrupts: Interrupts, only_found: bool) -> None:
        trial = self.trial
        try:
            run = found[0] if (found := find_run(trial)) and self._still_counts(found[1]) else None
            if only_found and not run:
                return
            self._run = run or self._start(interrupts)
            trial.id, trial.state, trial.is_unfinished = self._run.entry.id, "running", False
            self._requests.count = int(trial.lags)
        except (BootstrapError, OSError) as error:
            self._fail(error)

    def _still_counts(self, status: Status) -> bool:
        """Whether the earlier run lives, or has ended unseen in a way that says something about its values."""
        if status["state"] in LIVE_STATES:
            return True
        if status["state"] == "succeeded":
            return bool(status["export_dir"]) or not (self.trial.is_unfinished and self._plan.export_dir)
        is_lost = status["state"] == "stopped" or status["exit_code"] == ClusterError.exit_code
        return self.trial.lags or not (is_lost or self.trial.is_unfinished)

    def _start(self, interrupts: Interrupts) -> Connection:
        trial = self.trial
        trial.id = trial.error = trial.exit_code = None
        trial.started, trial.is_unfinished, trial.earlier_examples = time.time(), False, trial.position
        trial.save(self._plan.folder)
        with progress.silenced():
            return start.begin(self._plan.config(trial), self._plan.given.yarn, interrupts)

    def follow(self) -> None:
        trial, plan = self.trial, self._plan
        if self._run:
            limits = Waiting(allocation_timeout=plan.given.allocation_timeout)
            trial.save(plan.folder)
            try:
                with progress.silenced():
                    status = follow(self._run, limits, self._requests, self._watch)
                trial.conclude(status, plan.metric, self._was_interrupted)
            except (BootstrapError, OSError) as error:
                self._fail(error)
        trial.save(plan.folder)

    def _watch(self, status: Status) -> None:
        trial = self.trial
        trial.observe(status, self._plan.metric)
        if status["state"] == "running" and not self._requests.count and self._lags(trial):
            trial.lags, self._requests.count = True, 1
            trial.save(self._plan.folder)

    def _fail(self, error: Exception) -> None:
        trial = self.trial
        trial.error, trial.exit_code = str(error), getattr(error, "exit_code", BootstrapError.exit_code)
        trial.state, trial.is_unfinished = "failed", True
