"""The three ways in which a feed reaches a model: a queue, tf.data, and NumPy."""

import collections
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap.cluster import failure, link
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.feed import Feed
from yarn_bootstrap.data.window import Columns

LENGTH_SUFFIX = "_length"
T = TypeVar("T")


def with_lengths(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """What a batch holds: the features, and the true length of each one that is padded."""
    lengths = {name + LENGTH_SUFFIX: Feature("int64") for name, feature in features.items() if feature.variable}
    return dict(features) | {name: feature for name, feature in lengths.items() if name not in features}


def pad(columns: Columns, features: Mapping[str, Feature]) -> Columns:
    """Pad each feature of varying length to the batch's longest, with its default, or else with 0 or b""."""
    batch = dict(columns)
    for name, feature in features.items():
        if feature.variable:
            lengths = np.fromiter(map(len, columns[name]), np.int64, len(columns[name]))
            padded = np.empty((len(lengths), lengths.max(initial=0), *feature.fixed_shape), feature.dtype)
            padded[...] = feature.filler() if feature.default is not None else b"" if feature.dtype == BYTES else 0
            padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(list(columns[name]))
            batch[name] = padded
            batch.setdefault(name + LENGTH_SUFFIX, lengths)
    return batch


def numpy_batches(feed: Feed, features: Mapping[str, Feature]) -> Iterator[Columns]:
    while True:
        feed.commit()
        if (columns := _reporting(feed.take)) is None:
            return
        feed.use()
        yield pad(columns, features)


def _reporting(call: Callable[[], T]) -> T:
    """Report a failure as it is, before TensorFlow wraps it, and even if the job should swallow it."""
    try:
        return call()
    except Exception as error:
        failure.report(link.current(), error)
        raise


def _dtype(feature: Feature) -> tf.DType:
    return tf.string if feature.dtype == BYTES else tf.as_dtype(feature.dtype)


def tf_dataset(feed: Feed, features: Mapping[str, Feature]) -> tf.data.Dataset:
    signature = {name: tf.TensorSpec([None, *f.shape], _dtype(f)) for name, f in with_lengths(features).items()}
    dataset = tf.data.Dataset.from_generator(lambda: numpy_batches(feed, features), output_signature=signature)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # a batch counts as trained on when the next is asked for
    return dataset.with_options(options)


def shuffle_batch(feed: Feed, features: Mapping[str, Feature], seed: int) -> dict[str, tf.Tensor]:
    """Batches through `tf.train.shuffle_batch`, whose queue holds one batch and keeps nothing back.

    An open queue never gives up its last `min_after_dequeue` records, and a closed one cannot take a lost worker's
    splits. So the wide shuffle is the window's, and each step tells the queue how many records to give.
    """
    outputs = with_lengths(features)
    queued = {name: feature for name, feature in outputs.items() if not feature.variable}
    # A queue needs fixed shapes. What varies in length goes around it, and is put in its order afterwards.
    around = {name: feature for name, feature in outputs.items() if feature.variable}
    stage = _Stage(feed, features, queued, list(around))
    with tf.name_scope("input"), tf.device("/device:CPU:0"):
        rows = tf.py_func(stage.for_queue, [], [tf.int32, *map(_dtype, queued.values())])
        for tensor, shape in zip(rows, [(), *(feature.shape for feature in queued.values())], strict=True):
            tensor.set_shape([None, *shape])
        size, *padded = tf.py_func(stage.for_step, [], [tf.int32, *map(_dtype, around.values())])
        size.set_shape([])
        summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
        shuffled = tf.train.shuffle_batch(rows, size, feed.batch_size, 0, seed=seed, enqueue_many=True)
        tf.get_collection_ref(tf.GraphKeys.SUMMARIES)[:] = summaries  # how full this queue is tells nothing
        order, *tensors = shuffled if isinstance(shuffled, list) else [shuffled]
        batch = dict(zip(queued, tensors, strict=True))
        for (name, feature), tensor in zip(around.items(), padded, strict=True):
            tensor.set_shape([None, *feature.shape])
            batch[name] = tf.gather(tensor, order)
    return {name: batch[name] for name in outputs}


class _Stage:
    """Passes each batch to the queue's runner, one step ahead of the step that will take it."""

    def __init__(self, feed: Feed, features: Mapping[str, Feature], queued: Mapping[str, Feature], around: list[str]):
        self._feed, self._features, self._queued, self._around = feed, features, queued, around
        self._to_queue: collections.deque[Columns] = collections.deque()
        self._to_step: collections.deque[Columns] = collections.deque()
        self._staged = threading.Semaphore(0)

    def for_queue(self) -> list[np.ndarray]:
        """Returns no rows rather than wait long, so that the runner can see its session end."""
        if not self._staged.acquire(timeout=0.1):
            return [np.empty(0, np.int32), *(np.empty((0, *f.fixed_shape), f.dtype) for f in self._queued.values())]
        batch = self._to_queue.popleft()
        return [np.arange(_rows(batch), dtype=np.int32), *(batch[name] for name in self._queued)]

    def for_step(self) -> list[np.ndarray]:
        self._feed.commit()
        if not self._to_step and not self._stage(wait=True):
            raise StopIteration  # which TensorFlow turns into OutOfRangeError, the usual end of input
        batch = self._to_step.popleft()
        self._feed.use()
        if _rows(batch) == self._feed.batch_size:  # a short one would mix with the next in the queue
            self._stage(wait=False)
        return [np.array(_rows(batch), np.int32), *(batch[name] for name in self._around)]

    def _stage(self, wait: bool) -> bool:
        if (columns := _reporting(lambda: self._feed.take(wait))) is not None:
            batch = pad(columns, self._features)
            self._to_step.append(batch)
            self._to_queue.append(batch)
            self._staged.release()
        return columns is not None


def _rows(batch: Columns) -> int:
    return len(next(iter(batch.values())))
