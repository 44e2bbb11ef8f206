"""The evaluator's part: measure each new checkpoint while training goes on, keep the best, and say when to stop."""

import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap import storage
from yarn_bootstrap.errors import JobError
from yarn_bootstrap.job_flags import FLAGS, settings
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.best_metric import BestMetric
from yarn_bootstrap.training.checkpoints import Checkpoints
from yarn_bootstrap.training.evaluation import Evaluation

POLL_SECONDS = 0.2
MOST_NANS = 100


def best_checkpoints(task: TaskContext, saver: tf.train.Saver) -> Checkpoints:
    """A copy in a folder of its own, which pruning cannot touch. In place of a data position it holds its metrics."""
    folder = storage.join(FLAGS.ckp_dir, "best")
    storage.makedirs(folder)
    return Checkpoints(folder, saver, 1, task.fencing.confirm, task.note)


def watch_checkpoints(task: TaskContext, evaluation: Evaluation, config: tf.ConfigProto | None) -> bool:
    """Returns True when the chief's last checkpoint has been measured, or False when the run stops."""
    saver = tf.train.Saver(max_to_keep=None)
    prepare = tf.group(tf.local_variables_initializer(), tf.tables_initializer())
    best = best_checkpoints(task, saver)
    tracker = BestMetric(settings.best_metric, task.note)
    with tf.Session(config=config) as session:
        if earlier := best.restore(session):
            tracker.is_best(earlier[1])
        measured = ""
        while not task.desired.finish:  # for as long as the run lives
            prefix, last = task.progress.newest_checkpoint()
            if prefix != measured and _load(session, saver, prefix):
                measured = prefix
                session.run(prepare)
                step, metrics = int(session.run(tf.train.get_global_step())), evaluation.run(session)
                task.state.gauges = metrics
                if tracker.is_best(metrics):
                    best.save(session, lambda: (step, metrics), final=False)  # noqa: B023 (called at once)
                    task.state.metrics = {f"best_{name}": value for name, value in (metrics | {"step": step}).items()}
                print(f"step {step:,}:", ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
                if settings.early_stop and tracker.nans == MOST_NANS:
                    raise JobError(f"--early_stop cannot act: {tracker.name} was NaN in all {MOST_NANS} evaluations")
                if tracker.misses == settings.early_stop and not last:
                    task.note(f"stopping early: {tracker.name} has not improved in {tracker.misses} evaluations")
                    task.update(early_stop=True)
            elif last:
                task.progress.evaluated()
                return True
            else:
                time.sleep(POLL_SECONDS)
    return False


def _load(session: tf.Session, saver: tf.train.Saver, prefix: str) -> bool:
    """False if the checkpoint was pruned meanwhile, in which case there is a newer one."""
    try:
        saver.restore(session, prefix)
    except (tf.errors.NotFoundError, ValueError):
        if storage.stat(prefix + ".commit"):
            raise
        return False
    return True
