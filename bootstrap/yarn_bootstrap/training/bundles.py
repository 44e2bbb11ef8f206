"""Sends a step's small gradients to each ps together. TensorFlow would make one call for every tensor."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

LARGE_BYTES = 1 << 20  # a dense gradient beyond this goes alone: it is not worth copying, and may leave sooner


def bundled(gradients: Sequence[Any], variables: Sequence[tf.Variable]) -> list[Any]:
    """The same gradients, each on its variable's device."""
    pieces = [[g.values, g.indices] if isinstance(g, tf.IndexedSlices) else [g] for g in gradients]
    bundles = collections.defaultdict(list)
    for own, variable in zip(pieces, variables, strict=True):
        for place, tensor in enumerate(own):
            if _is_small(tensor) and tensor.device != variable.device:
                bundles[variable.device, tensor.dtype].append((own, place))
    for (device, _), members in bundles.items():
        tensors = [own[place] for own, place in members]
        sizes = [tensor.shape.num_elements() for tensor in tensors]
        if len(tensors) < (3 if None in sizes else 2):  # sizes that vary take a call of their own
            continue
        if None in sizes:
            sizes = tf.stack([tf.size(tensor) for tensor in tensors])
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        with tf.device(device):
            for (own, place), part in zip(members, tf.split(flat, sizes, num=len(tensors)), strict=True):
                own[place] = tf.reshape(part, [-1 if size is None else size for size in own[place].shape.as_list()])
    pairs = zip(pieces, gradients, strict=True)
    return [tf.IndexedSlices(*own, g.dense_shape) if isinstance(g, tf.IndexedSlices) else own[0] for own, g in pairs]


def _is_small(tensor: tf.Tensor) -> bool:
    """Only its first dimension may vary, as that of a sparse gradient does."""
    if tensor.shape.rank is None or not all(tensor.shape.as_list()[1:]):
        return False
    return math.prod(size or 1 for size in tensor.shape.as_list()) * tensor.dtype.size <= LARGE_BYTES
