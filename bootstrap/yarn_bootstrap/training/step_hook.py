"""The hook that every worker trains under."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import ClusterError, JobError
from yarn_bootstrap.protocol.messages import PS
from yarn_bootstrap.task import failure
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training import finite_check
from yarn_bootstrap.training.callables import Calls
from yarn_bootstrap.training.graph import leaves, ops_behind
from yarn_bootstrap.training.input import stream
from yarn_bootstrap.training.timing import Timing
from yarn_bootstrap.training.train_metrics import TrainMetrics
from yarn_bootstrap.training.update import synchronous
from yarn_bootstrap.training.update.fusion import bundle_reads
from yarn_bootstrap.training.update.local import LocalSteps

_READS = ("Identity", "ReadVariableOp", "IsVariableInitialized", "VarIsInitializedOp")


class StepHook(tf.train.SessionRunHook):
    """Every worker's part: report each step, and stop at the last one or when told to."""

    def __init__(
        self,
        task: TaskContext,
        step: tf.Variable,
        loss: tf.Tensor | None,
        last_step: int | None,
        metrics: Mapping[str, tf.Tensor] = {},
    ) -> None:
        self._task, self.variable, self._last = task, step, last_step or math.inf
        self._fetches = {"step": step} | ({} if loss is None else {"loss": loss})
        self._train_metrics = TrainMetrics(task.state, metrics)
        update = next(iter(tf.get_collection(synchronous.COLLECTION)), None)
        self._together = update if isinstance(update, synchronous.Synchronous) else None
        self._local = update if isinstance(update, LocalSteps) else None
        self._timing = Timing(task.state, uses_ps=bool(task.cluster and task.cluster[PS] and not self._local))
        self._told = self._trains = False
        self._known: dict[int, tuple[Any, bool]] = {}

    @property
    def interrupted(self) -> bool:
        return self._told or any(each.interrupted for each in stream.FEEDS)

    def read(self, session: tf.Session) -> int:
        self._task.state.step = int(session.run(self.variable))
        return self._task.state.step

    def reached_last(self) -> bool:
        return (self._task.state.step or 0) >= self._last or self._task.desired.early_stop

    def begin(self) -> None:
        if self._local:
            self._local.build(self.variable, self._last)
        elif train_ops := tf.get_collection(synchronous.BUNDLED):
            with tf.control_dependencies(None):
                self._fetches["step"] = tf.identity(self.variable)  # on the worker, so that it comes with the weights
            bundle_reads([*train_ops, self._fetches["step"].op])  # only now, so that the job's export has none of it

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        if self._local:
            self._local.open(session, coord)
        self._divert(session)
        self.read(session)
        if self.reached_last():
            self._stop_feeds()
            coord.request_stop()

    def _divert(self, session: tf.Session) -> None:
        """Take the runs that train out of the session's hands. All others still go its way."""
        plain = session.run
        step = self._local.run if self._local else functools.partial(self._fenced, Calls(session, plain).run)

        def run(fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
            if self._trains and isinstance(fetches, dict) and self in fetches:
                return step(fetches, feed_dict, options, run_metadata)
            if self._local:
                self._local.mirror(fetches, feed_dict)
            return plain(fetches, feed_dict, options, run_metadata)

        session.run = run

    def _fenced(self, run: Callable[..., Any], *args: Any) -> Any:
        """What `watch` does for `Session.run`, which a prepared call goes around."""
        try:
            self._task.check_lease()
            return run(*args)
        except (tf.errors.UnavailableError, tf.errors.AbortedError, ClusterError) as error:
            failure.halt(self._task, error)

    def before_run(self, run: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        # The loss goes only with a run that trains: with any other it would use up a batch, or lack its feed.
        self._trains = any(map(self._advances, leaves(run.original_args.fetches)))
        if not self._trains:
            return tf.train.SessionRunArgs({"step": self.variable})
        fetches = self._fetches | self._train_metrics.fetches(run.original_args)
        return tf.train.SessionRunArgs(fetches, self._together and self._together.feeds, self._timing.before_step())

    def _advances(self, fetch: Any) -> bool:
        """Whether running `fetch` writes to the global step, or is a synchronous step."""
        if id(fetch) not in self._known:
            seen = ops_behind(self.variable.graph, fetch)
            writers = [op for op in seen if op.type not in _READS and self.variable.op in (t.op for t in op.inputs)]
            pushes = bool(self._together and self._together.push in seen)
            self._known[id(fetch)] = fetch, pushes or bool(writers)  # the fetch is kept, so that its id stays its own
        return self._known[id(fetch)][1]

    def after_run(self, run: tf.train.SessionRunContext, values: tf.train.SessionRunValues) -> None:
        state, step = self._task.state, int(values.results["step"])
        if "loss" in values.results:
            loss = float(values.results["loss"].mean())
            if not math.isfinite(loss):
                raise JobError(f"the loss is {loss}. {finite_check.ADVICE}")
            state.loss = loss if state.loss is None else 0.95 * state.loss + 0.05 * loss
        self._train_metrics.take(values.results)
        if self._together and self._trains:
            step = self._together.finish_step(run.session)
        if self._trains:
            self._timing.after_step(values.run_metadata)
        state.progress_count += step != state.step
        state.step = step
        for each in stream.FEEDS if self._trains else ():
            each.stepped()
        if step + 1 >= self._last and not self._together:  # it may have been read before this run added to it
            if self._local:
                self._local.push()
            self.read(run.session)
        self._told = self._task.desired.finish and not self.reached_last()
        if self._told or self.reached_last():
            self._stop_feeds()
            run.request_stop()

    def _stop_feeds(self) -> None:
        for each in stream.FEEDS:
            each.stop()

    def end(self, session: tf.Session) -> None:
        if self._local:
            self._local.close()
        self._timing.update()
        for each in stream.FEEDS:
            each.close()
        self._task.ask("leave")
        self.read(session)
