"""The hook that the chief trains under, beside Steps."""

import math
import threading
import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap.cluster import failure
from yarn_bootstrap.cluster.link import Link
from yarn_bootstrap.data import feed
from yarn_bootstrap.job_flags import FLAGS, setting
from yarn_bootstrap.training import evaluator, gates
from yarn_bootstrap.training.checkpoints import Checkpoints
from yarn_bootstrap.training.evaluation import Evaluation
from yarn_bootstrap.training.export import Export
from yarn_bootstrap.training.soundness import Soundness
from yarn_bootstrap.training.steps import Steps
from yarn_bootstrap.training.warm_start import WarmStart
from yarn_bootstrap.waiting import wait_for

# A lost ps costs the work since the last checkpoint, so by default they come as often as is cheap.
LEAST_PAUSE_SECONDS, PAUSE_PER_SAVE = 10.0, 10
SUPERVISED = math.inf  # the deadline of a wait for other workers is the supervisor's, which reports every task's stack


class Chief(tf.train.SessionRunHook):
    """The chief's part: set the variables, save them from a thread of its own, and evaluate and export at the end."""

    def __init__(
        self, link: Link, steps: Steps, saver: tf.train.Saver, evaluation: Evaluation | None, export: Export | None
    ) -> None:
        self._link, self._steps, self._evaluation, self._export = link, steps, evaluation, export
        self._saver = saver
        self._initialise = tf.group(tf.global_variables_initializer())
        keep = setting("keep_checkpoints")
        self._checkpoints = Checkpoints(FLAGS.ckp_dir, saver, keep, lambda: link.ask("confirm"), link.note)
        self._warm_start, self._soundness = WarmStart(link), Soundness()
        self.stop_saving = threading.Event()

    def set_variables(self, _: tf.train.Scaffold, session: tf.Session) -> None:
        if self._link.ask("has_begun"):
            return  # we replace a lost chief, and the ps holds newer variables than any checkpoint
        restored = self._checkpoints.restore(session)
        if not restored:
            session.run(self._initialise)
            self._warm_start.load(session)
        prefix, position = restored or ("", {})
        no_data_left = self._link.ask("begin", position, setting("reset_data_position"))
        step = self._steps.read(session)
        if restored and (no_data_left or self._steps.reached_last()):
            flag = "--epochs" if no_data_left else "--train_steps"
            self._link.note(f"nothing is left to train: {prefix} has reached {flag} already. Raise it to go on.")
        elif restored:
            self._link.note(f"resumed from {prefix} at step {step:,}")

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._soundness.excuse(session)
        self._saving = threading.Thread(target=self._keep_saving, args=(session,), name="checkpoints", daemon=True)
        self._saving.start()

    def _keep_saving(self, session: tf.Session) -> None:
        try:
            pause = LEAST_PAUSE_SECONDS
            while not self.stop_saving.wait(setting("checkpoint_secs") or pause):
                began = time.monotonic()
                with session.graph.as_default():  # a new thread may be in eager mode
                    self._save(session, last=False)
                pause = max(LEAST_PAUSE_SECONDS, PAUSE_PER_SAVE * (time.monotonic() - began))
        except Exception as error:  # noqa: BLE001 (it is reported)
            # Otherwise the job's own error has closed the session.
            if not self.stop_saving.is_set() or self._link.ask("is_closed"):
                failure.halt(self._link, error)

    def _save(self, session: tf.Session, last: bool) -> None:
        position = self._link.ask("position")
        step = int(session.run(self._steps.variable))
        final = last and not self._steps.interrupted
        prefix = self._checkpoints.save(session, step, position, final, lambda: self._soundness.check(session))
        self._link.state.checkpoint = prefix
        self._link.ask("saved", prefix, last)

    def end(self, session: tf.Session) -> None:
        wait_for("the other workers to finish", lambda: self._link.ask("close"), SUPERVISED)
        self._link.state.busy = True
        began = time.monotonic()
        self.stop_saving.set()
        self._saving.join()  # bounded by the storage layer's deadlines
        self._steps.read(session)
        self._save(session, last=True)
        self._link.update(checkpoint_seconds=time.monotonic() - began)
        if not self._steps.interrupted:
            self._deliver(session, self._link.state.checkpoint)

    def _deliver(self, session: tf.Session, prefix: str) -> None:
        """With early stopping, the model that is measured and exported is the best one."""
        wait_for("the evaluator to finish", lambda: self._link.ask("is_evaluated"), SUPERVISED)
        if setting("early_stop") and (best := evaluator.best_checkpoints(self._link, self._saver).restore(session)):
            prefix = best[0]
            self._link.note(f"the result is that of the best checkpoint, {prefix}")
        if self._evaluation:
            self._link.update(metrics=self._link.state.metrics | self._evaluation.run(session))
        gates.check(gates.parse(setting("require")), self._link.state.metrics)
        if self._export and (export_dir := setting("export_dir")):
            features = feed.FEEDS[0].features if feed.FEEDS else {}
            self._link.update(export_dir=self._export.write(session, prefix, export_dir, features))
