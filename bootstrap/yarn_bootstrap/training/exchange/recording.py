"""Notes which of a job's ops are its optimizer's, and where the gradients enter them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import tensorflow.compat.v1 as tf

from yarn_bootstrap.ps.means import DENSE, IDS, ROWS
from yarn_bootstrap.training.embedding.keyed_table import KeyedTable

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Apply = Callable[[list[Gradient]], tf.Operation]  # makes the op that applies gradients, and adds 1 to the global step


@dataclass
class Update:
    """What a job's training ops are made of."""

    train_ops: list[tf.Operation] = field(default_factory=list)
    ops: set[tf.Operation] = field(default_factory=set)  # that the optimizer made, from where the gradients enter it
    sent: dict[tf.Operation, tf.Tensor] = field(default_factory=dict)  # what the worker gives to each of those entries
    kinds: dict[str, str] = field(default_factory=dict)  # of those tensors, by name
    skipped: set[tf.Operation] = field(default_factory=set)  # whose inputs serve only TensorFlow's transport
    pushes: dict[tf.Operation, KeyedTable] = field(default_factory=dict)  # whose inputs go to an embedding table
    after_barrier: tf.Operation | None = None  # under `sync`, the op that applies the mean
    sums_duplicates: bool = False  # the optimizer that is recorded next adds up the gradients of one row

    def outgoing(self, gradients: Sequence[Gradient]) -> list[tf.Tensor]:
        """The tensors that the exchange sends for these."""
        tensors = []
        for gradient in gradients:
            if isinstance(gradient, tf.IndexedSlices):
                rows, ids = gradient.values, gradient.indices
                if self.sums_duplicates:
                    ids, places = tf.unique(ids)
                    rows = tf.unsorted_segment_sum(rows, places, tf.size(ids))
                parts = [(ROWS, rows), (IDS, ids)]
            else:
                parts = [(DENSE, gradient)]
            for kind, tensor in parts:
                tensors.append(tf.identity(tensor))
                self.kinds[tensors[-1].name] = kind
        return tensors

    def record(self, outgoing: list[tf.Tensor], arrived: Sequence[Gradient], apply: Apply) -> tf.Operation:
        """Returns `apply(arrived)`, where `arrived` is what TensorFlow's transport makes of the gradients."""
        graph, given = tf.get_default_graph(), iter(outgoing)
        before = graph.num_operations()

        def enter(tensor: tf.Tensor) -> tf.Tensor:
            with tf.device(tensor.device):
                entry = tf.identity(tensor)
            self.sent[entry.op] = next(given)
            return entry

        applied = apply(
            [
                tf.IndexedSlices(enter(each.values), enter(each.indices), each.dense_shape)
                if isinstance(each, tf.IndexedSlices)
                else enter(each)
                for each in arrived
            ]
        )
        self.ops.update(graph.get_operations()[before:])
        return applied
