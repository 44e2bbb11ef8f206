"""A MonitoredTrainingSession that reports progress, checkpoints the data position, and lets a chief rejoin."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.cluster import failure
from yarn_bootstrap.cluster.link import Link
from yarn_bootstrap.data import feed
from yarn_bootstrap.errors import JobError, UsageError
from yarn_bootstrap.job_flags import FLAGS, setting
from yarn_bootstrap.training.checkpoints import Checkpoints
from yarn_bootstrap.training.evaluation import Evaluation
from yarn_bootstrap.waiting import wait_for

SUMMARY_SECONDS = 10
SUPERVISED = math.inf  # the deadline of a wait for other workers is the supervisor's, which reports every task's stack
_READS = ("Identity", "ReadVariableOp", "IsVariableInitialized", "VarIsInitializedOp")


class Leaving(BaseException):
    """Unwinds a worker that was told to stop, so that what follows its training loop does not run."""


@contextlib.contextmanager
def busy(link: Link) -> Iterator[None]:
    before, link.state.busy = link.state.busy, True
    try:
        yield
    finally:
        link.state.busy = before


@contextlib.contextmanager
def training_session(
    link: Link,
    target: str,
    loss: tf.Tensor | None,
    evaluation: Evaluation | None,
    last_step: int | None,
    hooks: Sequence[tf.train.SessionRunHook],
    config: tf.ConfigProto | None,
) -> Iterator[tf.train.MonitoredSession]:
    step = tf.train.get_global_step()
    if step is None:
        raise JobError("`self.session` needs a global step: pass tf.train.get_or_create_global_step() to `minimize`")
    if link.state.helper:
        raise JobError("a job can open `self.session` only once")
    if link.cluster and not link.cluster["ps"] and len(link.cluster["worker"]) > 1:
        raise UsageError("these workers share their variables through a ps, so the run needs --ps 1 or more")
    link.update(helper=True, in_session=True, last_step=last_step)
    steps = _Steps(link, step, loss, last_step)
    saver = tf.train.Saver(sharded=True, max_to_keep=None)
    chief = _Chief(link, steps, saver, evaluation) if link.index == 0 else None
    if not chief:
        wait_for("the chief to set the variables", lambda: link.ask("has_begun") or link.orders.finish, SUPERVISED)
        if link.orders.finish or link.ask("is_closed"):
            raise Leaving
    has_summaries = bool(tf.get_collection(tf.GraphKeys.SUMMARIES))
    try:
        with tf.train.MonitoredTrainingSession(
            master=target,
            is_chief=bool(chief),
            scaffold=tf.train.Scaffold(init_op=tf.no_op(), init_fn=chief and chief.set_variables, saver=saver),
            hooks=[*hooks, steps, *([chief] if chief else [])],
            config=config,
            summary_dir=FLAGS.ckp_dir if has_summaries else None,
            save_summaries_secs=SUMMARY_SECONDS,
            save_summaries_steps=None,
            log_step_count_steps=None,
        ) as session:
            yield session
    finally:
        if chief:
            chief.stop_saving.set()
    if steps.interrupted:
        raise Leaving
    link.state.busy = True  # whatever follows training takes no steps


class _Steps(tf.train.SessionRunHook):
    """Every worker's part: report each step, and stop at the last one or when told to."""

    def __init__(self, link: Link, step: tf.Variable, loss: tf.Tensor | None, last_step: int | None) -> None:
        self._link, self.variable, self._last = link, step, last_step or math.inf
        self._fetches = {"step": step} | ({} if loss is None else {"loss": loss})
        self._told = self._trains = False
        self._known: dict[int, tuple[Any, bool]] = {}

    @property
    def interrupted(self) -> bool:
        return self._told or any(each.interrupted for each in feed.FEEDS)

    def read(self, session: tf.Session) -> int:
        self._link.state.step = int(session.run(self.variable))
        return self._link.state.step

    def reached_last(self) -> bool:
        return (self._link.state.step or 0) >= self._last

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self.read(session)
        if self.reached_last():
            self._stop_feeds()
            coord.request_stop()

    def before_run(self, context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        # The loss goes only with a run that trains: with any other it would use up a batch, or lack its feed.
        self._trains = any(map(self._advances, tf.nest.flatten(context.original_args.fetches)))
        return tf.train.SessionRunArgs(self._fetches if self._trains else {"step": self.variable})

    def _advances(self, fetch: Any) -> bool:
        """Whether running `fetch` writes to the global step."""
        if id(fetch) not in self._known:
            element = self.variable.graph.as_graph_element(fetch) if isinstance(fetch, str) else fetch
            seen, ahead = set(), [getattr(element, "op", element)]
            while ahead:
                if isinstance(op := ahead.pop(), tf.Operation) and op not in seen:
                    seen.add(op)
                    ahead += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            writers = [op for op in seen if op.type not in _READS and self.variable.op in (t.op for t in op.inputs)]
            self._known[id(fetch)] = fetch, bool(writers)  # the fetch is kept, so that its id stays its own
        return self._known[id(fetch)][1]

    def after_run(self, context: tf.train.SessionRunContext, values: tf.train.SessionRunValues) -> None:
        state, step = self._link.state, int(values.results["step"])
        state.ticks += step != state.step
        state.step = step
        for each in feed.FEEDS if self._trains else ():
            each.stepped()
        if "loss" in values.results:
            loss = float(values.results["loss"].mean())
            if not math.isfinite(loss):
                raise JobError(f"the loss is {loss}. Try a lower --learning_rate, and look for bad values in the data.")
            state.loss = loss if state.loss is None else 0.95 * state.loss + 0.05 * loss
        if step + 1 >= self._last:  # it may have been read before this run added to it
            self.read(context.session)
        self._told = self._link.orders.finish and not self.reached_last()
        if self._told or self.reached_last():
            self._stop_feeds()
            context.request_stop()

    def _stop_feeds(self) -> None:
        for each in feed.FEEDS:
            each.stop()

    def end(self, session: tf.Session) -> None:
        for each in feed.FEEDS:
            each.close()
        self._link.ask("leave")
        self.read(session)


class _Chief(tf.train.SessionRunHook):
    """The chief's part: set the variables, save them from a thread of its own, and evaluate at the end."""

    def __init__(self, link: Link, steps: _Steps, saver: tf.train.Saver, evaluation: Evaluation | None) -> None:
        self._link, self._steps, self._evaluation = link, steps, evaluation
        self._initialise = tf.group(tf.global_variables_initializer())
        keep = setting("keep_checkpoints")
        self._checkpoints = Checkpoints(FLAGS.ckp_dir, saver, keep, lambda: link.ask("confirm"), link.note)
        self.stop_saving = threading.Event()

    def set_variables(self, _: tf.train.Scaffold, session: tf.Session) -> None:
        if self._link.ask("has_begun"):
            return  # we replace a lost chief, and the ps holds newer variables than any checkpoint
        restored = self._checkpoints.restore(session)
        if not restored:
            session.run(self._initialise)
        prefix, position = restored or ("", {})
        no_data_left = self._link.ask("begin", position, setting("reset_data_position"))
        step = self._steps.read(session)
        if restored and (no_data_left or self._steps.reached_last()):
            flag = "--epochs" if no_data_left else "--train_steps"
            self._link.note(f"nothing is left to train: {prefix} has reached {flag} already. Raise it to go on.")
        elif restored:
            self._link.note(f"resumed from {prefix} at step {step:,}")

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._saving = threading.Thread(target=self._keep_saving, args=(session,), name="checkpoints", daemon=True)
        self._saving.start()

    def _keep_saving(self, session: tf.Session) -> None:
        try:
            while not self.stop_saving.wait(setting("checkpoint_secs")):
                self._save(session, final=False)
        except Exception as error:  # noqa: BLE001 (it is reported)
            if not self.stop_saving.is_set() or self._link.ask(
                "is_closed"
            ):  # else the job's own error closed the session
                failure.halt(self._link, error)

    def _save(self, session: tf.Session, final: bool) -> None:
        position = self._link.ask("position")
        step = int(session.run(self._steps.variable))
        self._link.state.checkpoint = self._checkpoints.save(session, step, position, final)

    def end(self, session: tf.Session) -> None:
        wait_for("the other workers to finish", lambda: self._link.ask("close"), SUPERVISED)
        with busy(self._link):
            self.stop_saving.set()
            self._saving.join()  # bounded by the storage layer's deadlines
            self._steps.read(session)
            self._save(session, final=not self._steps.interrupted)
            if self._evaluation and not self._steps.interrupted:
                self._link.update(metrics=self._link.state.metrics | self._evaluation.run(session))
