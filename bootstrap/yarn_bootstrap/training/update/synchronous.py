"""`--update sync`: each step applies the mean of all workers' gradients."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.protocol.coordinator import Round
from yarn_bootstrap.training.exchange.recording import Apply, Gradient
from yarn_bootstrap.training.update.rule import UpdateRule


class Synchronous(UpdateRule):
    """On TensorFlow's transport, each worker leaves its gradients on the ps, and one of them then applies the mean.

    SyncReplicasOptimizer cannot weigh unequal batches, and hangs when one worker has a batch more than another.
    """

    is_exclusive = knows_step = True
    _round: int | None = None

    def train_op(self, gradients: Sequence[Gradient], variables: Sequence[tf.Variable], apply: Apply) -> tf.Operation:
        by_device = collections.defaultdict(list)
        for number, variable in enumerate(variables):
            by_device[variable.device].append(number)
        means: list[Any] = [None] * len(gradients)
        pushes, discards, update = [], [], self.update
        outgoing = update.outgoing(gradients)
        # The job's control dependencies belong to the push alone. Run again with the rest, they would use up a batch.
        with tf.control_dependencies(None):
            self._key = tf.placeholder(tf.int64, [], name="update_sync_runs_only_under_self_session")
            self._keys, self._weights = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float64, [None])
            for place, (device, numbers) in enumerate(by_device.items()):
                with tf.device(device):
                    buffer = _GradientBuffer(f"gradients_{place}", [gradients[number] for number in numbers])
                    pushes.append(buffer.put(self._key))
                    discards.append(buffer.remove(self._key))
                    for number, mean in zip(numbers, buffer.mean(self._keys, self._weights), strict=True):
                        means[number] = mean
            self._discard, self._apply = tf.group(discards), update.record(outgoing, means, apply)
        self.push = tf.group(pushes)
        update.train_ops, update.skipped, update.after_barrier = [self.push], {self.push}, self._apply
        self.feeds = {self._key: self._task.state.incarnation}
        return self.push

    def finish_step(self, session: tf.Session, step: int) -> int:
        """After `push`: wait until the round has been applied, and return the global step."""
        quorum, barrier = settings.replicas_to_aggregate, self._task.barrier
        rows = self._inputs[0].rows_in_use if self._inputs else 1
        news = self._timed(barrier.arrive, self._round, rows, quorum)
        while not news or "parts" in news:  # the supervisor bounds this wait
            if news:
                keys, counts = zip(*news["parts"], strict=True)
                session.run(self._apply, {self._keys: keys, self._weights: [n / sum(counts) for n in counts]})
                news = self._timed(barrier.applied, int(session.run(tf.train.get_global_step(session.graph))), quorum)
            else:
                news = self._timed(barrier.await_round, quorum)
        session.run(self._discard, self.feeds)
        self._round = news["round"]
        self._task.state.dropped += not news["counted"]
        return news["step"]

    def _timed(self, call: Callable[..., Round | None], *args: Any) -> Round | None:
        began = time.monotonic()
        news = call(*args)
        self._task.state.peer_seconds += time.monotonic() - began
        return news


class _GradientBuffer:
    """The gradients of one ps's variables, by worker. Sparse ones stay sparse."""

    def __init__(self, name: str, gradients: Sequence[Gradient]) -> None:
        self._gradients = gradients
        self._pieces = [(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else (g,) for g in gradients]
        self._flat = tf.nest.flatten(self._pieces)
        self._how = {"indices": tf.range(len(self._flat)), "dtypes": [t.dtype for t in self._flat], "shared_name": name}

    def put(self, key: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.MapStage(key=key, values=self._flat, **self._how)

    def remove(self, key: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.MapUnstage(key=key, **self._how)[0].op

    def _weighted(self, key: tf.Tensor, weight: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
        found = tf.nest.pack_sequence_as(self._pieces, tf.raw_ops.MapPeek(key=key, **self._how))
        return [(values * tf.cast(weight, values.dtype), *rest) for values, *rest in found]

    def mean(self, keys: tf.Tensor, weights: tf.Tensor) -> list[Gradient]:
        def add(at: tf.Tensor, sums: list[tuple[tf.Tensor, ...]]) -> tuple[tf.Tensor, list[tuple[tf.Tensor, ...]]]:
            pairs = zip(sums, self._weighted(keys[at], weights[at]), strict=True)
            return at + 1, [
                (a[0] + b[0],) if len(a) == 1 else (tf.concat([a[0], b[0]], 0), tf.concat([a[1], b[1]], 0))
                for a, b in pairs
            ]

        start = tf.constant(1), self._weighted(keys[0], weights[0])
        unknown = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        _, sums = tf.while_loop(lambda at, _: at < tf.size(keys), add, start, unknown, parallel_iterations=1)
        means = []
        for gradient, (values, *indices) in zip(self._gradients, sums, strict=True):
            if indices:
                values.set_shape([None, *gradient.values.shape[1:]])
                indices[0].set_shape([None])
                # Not the gradient's own dense_shape, which may depend on the batch and so use one up.
                means.append(tf.IndexedSlices(values, indices[0], _constant(gradient.dense_shape)))
            else:
                values.set_shape(gradient.shape)
                means.append(values)
        return means


def _constant(tensor: tf.Tensor | None) -> tf.Tensor | None:
    value = None if tensor is None else tf.get_static_value(tensor)
    return None if value is None else tf.constant(value)
