"""`--update async`: the ps applies each worker's gradients as they come."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.training.exchange.recording import Apply, Gradient
from yarn_bootstrap.training.update.fusion import fuse_gradients, fuse_reads
from yarn_bootstrap.training.update.rule import UpdateRule


class Asynchronous(UpdateRule):
    _fused: tuple[tf.Operation, ...] = ()

    def train_op(self, gradients: Sequence[Gradient], variables: Sequence[tf.Variable], apply: Apply) -> tf.Operation:
        update, outgoing = self.update, self.update.outgoing(gradients)
        if tf.resource_variables_enabled():  # Keras gathers all gradients in one place, and would fetch them back
            update.train_ops.append(update.record(outgoing, gradients, apply))
        else:
            arrived = fuse_gradients(gradients, variables)
            with tf.device(tf.train.get_global_step().device):  # or the ps would ask the worker before it counts a step
                update.train_ops.append(update.record(outgoing, arrived, apply))
            self._fused += (update.train_ops[-1],)
        return update.train_ops[-1]

    def build(self, step: tf.Variable, last_step: float) -> Any:
        if not self._fused:
            return step
        with tf.control_dependencies(None):
            copy = tf.identity(step)  # on the worker, so that it comes with the weights
        fuse_reads([*self._fused, copy.op])  # only now, so that the job's export has none of it
        return copy
