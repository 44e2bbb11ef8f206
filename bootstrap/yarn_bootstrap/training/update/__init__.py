"""How a worker's gradients reach the variables: one rule for each value of `--update`."""

from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import JobError, UsageError
from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.embedding.pushes import TableGradients, push_ops
from yarn_bootstrap.training.exchange.recording import Apply, Gradient
from yarn_bootstrap.training.update.asynchronous import Asynchronous
from yarn_bootstrap.training.update.local import LocalSteps
from yarn_bootstrap.training.update.rule import UpdateRule
from yarn_bootstrap.training.update.synchronous import Synchronous

_RULES = {"async": Asynchronous, "sync": Synchronous, "local": LocalSteps}


def graph_rule() -> UpdateRule | None:
    """The default graph's. The class is the collection's key, since TensorFlow would try to save one with a string."""
    return next(iter(tf.get_collection(UpdateRule)), None)


def train_op(
    task: TaskContext,
    gradients: Sequence[Gradient],
    variables: Sequence[tf.Variable],
    apply: Apply,
    sums_duplicates: bool = False,
    for_tables: TableGradients | None = None,
) -> tf.Operation:
    """The op for a job to run in each step. The gradients are of a mean over the batch.

    With `sums_duplicates`, `apply` gives the same result if a sparse gradient's rows of one id come as their sum.
    """
    if settings.update != "sync" and settings.replicas_to_aggregate:
        raise UsageError("--replicas_to_aggregate needs --update sync")
    if (rule := graph_rule()) is None:
        tf.add_to_collection(UpdateRule, rule := (_RULES[settings.update] if task.has_ps else UpdateRule)(task))
    elif rule.is_exclusive:
        raise JobError(f"--update {settings.update} takes one training op, and this job has made a second")
    if settings.update == "local" and not task.has_ps:
        task.note("--update local changes nothing in a run with no ps")
    rule.update.sums_duplicates = sums_duplicates
    if not for_tables:
        return rule.train_op(gradients, variables, apply)
    if isinstance(rule, LocalSteps):
        raise UsageError("--update local cannot train an embedding table, which no worker holds. Use async or sync.")
    rule.update.pushes |= (pushes := push_ops(for_tables, calls_ps=not isinstance(rule, Synchronous)))
    with tf.control_dependencies(list(pushes)):
        return rule.train_op(gradients, variables, apply)
