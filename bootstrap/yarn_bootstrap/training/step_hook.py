"""The hook that every worker trains under."""

import math
import time
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import DIVERGED, JobError
from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.task import failure
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.graph import leaves, ops_behind
from yarn_bootstrap.training.input.stream import Inputs
from yarn_bootstrap.training.timing import Timing
from yarn_bootstrap.training.train_metrics import TrainMetrics
from yarn_bootstrap.training.update.rule import UpdateRule
from yarn_bootstrap.waiting import wait_for

SUPERVISED = math.inf  # the deadline of a wait for other workers is the supervisor's, which reports every task's stack
_READS = ("Identity", "ReadVariableOp", "IsVariableInitialized", "VarIsInitializedOp")


class StepHook(tf.train.SessionRunHook):
    """Every worker's part: report each step, and stop at the last one or when told to."""

    def __init__(
        self,
        task: TaskContext,
        rule: UpdateRule,
        inputs: Inputs,
        step: tf.Variable,
        loss: tf.Tensor | None,
        last_step: int | None,
        metrics: Mapping[str, tf.Tensor] = {},
        pauses_by_epoch: bool = False,
    ) -> None:
        self._task, self.variable, self._last = task, step, last_step or math.inf
        self._fetches = {"step": step} | ({} if loss is None else {"loss": loss})
        self._train_metrics = TrainMetrics(task.state, metrics)
        self._rule, self.inputs = rule, inputs
        self._timing = Timing(task.state, uses_ps=task.has_ps and rule.calls_ps, traces=not rule.is_timed)
        self.told = self._trains = self._is_stopped = False
        self._pauses_by_epoch, self._mark = pauses_by_epoch, 0
        self._known: dict[int, tuple[Any, bool]] = {}

    @property
    def interrupted(self) -> bool:
        return self.told or self.inputs.interrupted

    def read(self, session: tf.Session) -> int:
        self._task.state.step = int(session.run(self.variable))
        return self._task.state.step

    def is_last(self, step: int) -> bool:
        return step >= self._last or self._task.desired.early_stop or self._is_stopped

    def reached_last(self) -> bool:
        return self.is_last(self._task.state.step or 0)

    def begin(self) -> None:
        self._fetches["step"] = self._rule.build(self.variable, self._last)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._rule.open(session, coord, self.inputs)
        self._divert(session)
        self._mark = self.read(session) // (settings.validate_every or 1)
        if settings.validate_every:
            self._task.pauses.enter()
        if self.reached_last():
            self.inputs.stop()
            coord.request_stop()

    def _divert(self, session: tf.Session) -> None:
        """Take the runs that train out of the session's hands. All others still go its way."""
        plain = session.run

        def run(fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
            if self._trains and isinstance(fetches, dict) and self in fetches:
                return self._rule.run_step(fetches, feed_dict, options, run_metadata)
            with self._rule.other_run(fetches, feed_dict):
                return plain(fetches, feed_dict, options, run_metadata)

        session.run = run

    def before_run(self, run: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        # The loss goes only with a run that trains: with any other it would use up a batch, or lack its feed.
        self._trains = any(map(self._advances, leaves(run.original_args.fetches)))
        if not self._trains:
            return tf.train.SessionRunArgs({"step": self.variable})
        if self._pauses_by_epoch:
            self._await_batch()
        fetches = self._fetches | self._train_metrics.fetches(run.original_args)
        return tf.train.SessionRunArgs(fetches, self._rule.feeds, self._timing.before_step())

    def _await_batch(self) -> None:
        try:
            if self.inputs[0].await_batch():
                self._rule.refresh()
        except Exception as error:  # reported even if the job should swallow it
            failure.report(self._task, error)
            raise

    def _pause(self, session: tf.Session, mark: int) -> None:
        """For --validate_every."""
        task, self._mark, began = self._task, mark, time.monotonic()
        self._rule.flush()
        wait_for(
            "the chief to validate", lambda: task.pauses.wait_at(mark) is not None or task.desired.finish, SUPERVISED
        )
        self._is_stopped = task.pauses.wait_at(mark) is False
        task.state.peer_seconds += time.monotonic() - began
        self.read(session)

    def _advances(self, fetch: Any) -> bool:
        """Whether running `fetch` writes to the global step, or is a synchronous step."""
        if id(fetch) not in self._known:
            seen = ops_behind(self.variable.graph, fetch)
            writers = [op for op in seen if op.type not in _READS and self.variable.op in (t.op for t in op.inputs)]
            self._known[id(fetch)] = fetch, self._rule.push in seen or bool(writers)  # kept, so its id stays its own
        return self._known[id(fetch)][1]

    def after_run(self, run: tf.train.SessionRunContext, values: tf.train.SessionRunValues) -> None:
        state, step = self._task.state, int(values.results["step"])
        if "loss" in values.results:
            loss = float(values.results["loss"].mean())
            if not math.isfinite(loss):
                raise JobError(f"the loss is {loss}. {DIVERGED}")
            state.loss = loss if state.loss is None else 0.95 * state.loss + 0.05 * loss
        self._train_metrics.take(values.results)
        if self._trains:
            step = self._rule.finish_step(run.session, step)
            self._timing.after_step(values.run_metadata)
        state.progress_count += step != state.step
        state.step = step
        for each in self.inputs if self._trains else ():
            each.stepped()
        pause_at = (self._mark + 1) * (settings.validate_every or math.inf)
        if step + 1 >= min(self._last, pause_at) and not self._rule.knows_step:  # it may lack this run's own
            self._rule.flush()
            step = self.read(run.session)
        if settings.validate_every and step >= pause_at and not self.reached_last():
            self._pause(run.session, step // settings.validate_every)
        self.told = self._task.desired.finish and not self.reached_last()
        if self.told or self.reached_last():
            self.inputs.stop()
            run.request_stop()

    def end(self, session: tf.Session) -> None:
        self._rule.close()
        self._timing.update()
        self.inputs.close()
        self._task.progress.leave()
        self.read(session)
