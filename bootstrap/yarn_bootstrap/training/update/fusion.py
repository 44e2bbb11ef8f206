"""Sends a step's small tensors between the worker and each ps together. TensorFlow would make one call for each."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.training.graph import ops_behind

LARGE_BYTES = 1 << 20  # a dense tensor beyond this goes alone: it is not worth copying, and may leave sooner
CARRIER = tf.float32
_CARRIED = (tf.float32, tf.int32, tf.float64, tf.int64)


def fuse_gradients(gradients: Sequence[Any], variables: Sequence[tf.Variable]) -> list[Any]:
    """The same gradients, each on its variable's device."""
    pieces = [[g.values, g.indices] if isinstance(g, tf.IndexedSlices) else [g] for g in gradients]
    groups = collections.defaultdict(list)
    for own, variable in zip(pieces, variables, strict=True):
        for place, tensor in enumerate(own):
            if _is_small(tensor) and tensor.device != variable.device:
                groups[variable.device].append((own, place))
    for device, members in groups.items():
        tensors = [own[place] for own, place in members]
        for (own, place), arrived in zip(members, _carry(tensors, "", device), strict=True):
            own[place] = arrived
    pairs = zip(pieces, gradients, strict=True)
    return [tf.IndexedSlices(*own, g.dense_shape) if isinstance(g, tf.IndexedSlices) else own[0] for own, g in pairs]


def fuse_reads(train_ops: Sequence[tf.Operation]) -> None:
    """Change the graph, so that what these ops read of the reference variables arrives together.

    Initialisers keep their own reads, since they run when only some of the variables have a value.
    """
    graph = tf.get_default_graph()
    variables = [*tf.global_variables(), *tf.local_variables()]
    starts = [*(each.initializer for each in variables), *tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)]
    readers: dict[tuple[str, str], dict[tf.Tensor, list[tuple[tf.Operation, int]]]] = {}
    for op in sorted(ops_behind(graph, list(train_ops)) - ops_behind(graph, starts), key=lambda op: op.name):
        is_plain = op.device and op._control_flow_context is None and not op.type.endswith(("Switch", "Enter"))
        for place, read in enumerate(op.inputs if is_plain else ()):
            if _is_read(read) and _task_of(read.op) != _task_of(op) and _is_small(read):
                readers.setdefault((read.device, op.device), {}).setdefault(read, []).append((op, place))
    for (source, target), reads in readers.items():
        with tf.name_scope("fused_reads"), tf.control_dependencies(None):
            arrivals = _carry(list(reads), source, target)
        for arrived, uses in zip(arrivals, reads.values(), strict=True):
            for op, place in uses:
                op._update_input(place, arrived)


def _is_read(tensor: tf.Tensor) -> bool:
    op = tensor.op
    is_snapshot = op.type == "Identity" and op.inputs[0].op.type == "VariableV2" and not op.control_inputs
    return is_snapshot and tensor.shape.is_fully_defined()


def _task_of(op: tf.Operation) -> tuple[Any, Any]:
    spec = tf.DeviceSpec.from_string(op.device)
    return spec.job, spec.task


def _carry(tensors: list[tf.Tensor], source: str, target: str) -> list[tf.Tensor]:
    """The same tensors on `target`, through one that holds their bits, after their sizes if these vary."""
    if len(tensors) < 2:
        return tensors
    words = [tensor.dtype.size // CARRIER.size for tensor in tensors]
    is_fixed = all(tensor.shape.is_fully_defined() for tensor in tensors)
    with tf.device(source):
        flat = [tf.reshape(_as(tensor, CARRIER), [-1]) for tensor in tensors]
        header = [] if is_fixed else [tf.bitcast(tf.stack([tf.size(each) for each in flat]), CARRIER)]
        whole = tf.concat([*header, *flat], 0)
    with tf.device(target):
        if is_fixed:
            parts = tf.split(whole, [each.shape.num_elements() for each in flat])
        else:
            sizes = tf.concat([[len(flat)], tf.bitcast(whole[: len(flat)], tf.int32)], 0)
            parts = tf.split(whole, sizes, num=1 + len(flat))[1:]
        shapes = [[-1 if size is None else size for size in tensor.shape.as_list()] for tensor in tensors]
        return [
            _as(tf.reshape(part, shape + [count] * (count > 1)), tensor.dtype)
            for part, shape, count, tensor in zip(parts, shapes, words, tensors, strict=True)
        ]


def _as(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.bitcast(tensor, dtype)


def _is_small(tensor: tf.Tensor) -> bool:
    """Only its first dimension may vary, as that of a sparse gradient does."""
    if tensor.dtype not in _CARRIED or tensor.shape.rank is None or not all(tensor.shape.as_list()[1:]):
        return False
    return math.prod(size or 1 for size in tensor.shape.as_list()) * tensor.dtype.size <= LARGE_BYTES
