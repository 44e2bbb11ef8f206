"""The test accuracy of 784-128-128-10 weights, found the same way for every side."""

import functools

import numpy as np
import tensorflow as tf

GOAL = 0.87
LOOK_EVERY = 300  # batches


def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    kinds = {"image_raw": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    example = tf.io.parse_example(records, kinds)
    return tf.reshape(tf.io.decode_raw(example["image_raw"], tf.uint8), [-1, 784]), example["label"]


@functools.cache
def _test_set(folder: str) -> tuple[np.ndarray, np.ndarray]:
    records = list(tf.compat.v1.io.tf_record_iterator(f"{folder}/test.tfrecords"))
    features = [tf.train.Example.FromString(record).features.feature for record in records]
    images = np.stack([np.frombuffer(each["image_raw"].bytes_list.value[0], np.uint8) for each in features])
    return images.astype(np.float32) / 255, np.array([each["label"].int64_list.value[0] for each in features])


def accuracy(weights: list[np.ndarray], folder: str) -> float:
    values, labels = _test_set(folder)
    for layer in range(3):
        values = (np.maximum(values, 0) @ weights[2 * layer]) + weights[2 * layer + 1]
    return float(np.mean(values.argmax(1) == labels))
