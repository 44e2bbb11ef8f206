"""A model that uses much of Keras, and writes down its batches so that a test can give `fit` the same."""

import json
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from keras import layers

from yarn_bootstrap import FLAGS, KerasJob
from yarn_bootstrap.task import context

FIRST_TEST_ID = 1000


def prepare(ids):
    x = tf.cast(ids, tf.float32)
    inputs = {
        "numbers": tf.stack([tf.sin(x), 5 + 3 * tf.cos(2 * x)], 1),
        "words": tf.strings.as_string(tf.stack([ids % 3, ids % 7], 1)),
    }
    labels = {"click": tf.cast(tf.sin(x) + tf.sin(5 * x) > 0, tf.float32)[:, None], "size": tf.cos(x)[:, None]}
    return inputs, labels, 1 + tf.cast(ids % 3 == 0, tf.float32)


def towers(by_batch):
    """With `by_batch` it has layers that make a record's gradient depend on the rest of its batch."""
    inputs = {"numbers": keras.Input((2,), name="numbers"), "words": keras.Input((2,), dtype="string", name="words")}
    scale = layers.Normalization()
    scale.adapt(np.array([[-1, 2], [1, 8]], np.float32))
    words = layers.Embedding(6, 3)(layers.StringLookup(vocabulary=list("01234"))(inputs["words"]))
    frozen = layers.Dense(2, trainable=False)
    hidden = layers.Concatenate()([frozen(scale(inputs["numbers"])), layers.GRU(3)(words)])
    frozen.set_weights([np.array([[1, 2], [3, -4]]) / 4, np.ones(2)])
    limited = {"kernel_regularizer": keras.regularizers.L2(0.02), "kernel_constraint": keras.constraints.MaxNorm(0.8)}
    hidden = layers.Dense(8, "tanh", **limited)(hidden)
    if by_batch:
        hidden = layers.Dropout(0.3)(layers.BatchNormalization(momentum=0.8)(hidden))
        hidden = layers.SpectralNormalization(layers.Dense(8, "tanh"))(layers.ActivityRegularization(l2=0.01)(hidden))
    outputs = {"click": layers.Dense(1, "sigmoid", name="click")(hidden), "size": layers.Dense(1, name="size")(hidden)}
    model = keras.Model(inputs, outputs)
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 5, 0.7) if by_batch else 0.02
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=0.1, global_clipnorm=0.7),
        loss={"click": "binary_crossentropy", "size": "mse"},
        loss_weights={"click": 1.0, "size": 0.3},
        metrics={"click": [keras.metrics.AUC(name="auc"), keras.metrics.Recall([0.3, 0.5], name="recall")]},
        weighted_metrics={"size": ["mae"]},
    )
    return model


def write_down(ids):
    if ids[0] < FIRST_TEST_ID:
        with Path(f"batches-{FLAGS.task_index}.json").open("a") as log:
            print(json.dumps([context.current().state.step, ids.tolist()]), file=log)
        time.sleep(FLAGS.step_secs)
    return np.float32(0)


class Towers(KerasJob):
    def model(self):
        return towers(FLAGS.by_batch)

    def prepare(self, batch):
        inputs, labels, weights = prepare(batch["id"])
        if FLAGS.contrary:  # the better it learns, the worse it tests
            labels["click"] = tf.cast(batch["id"] < FIRST_TEST_ID, tf.float32)[:, None]
        return inputs, labels, weights + tf.ensure_shape(tf.numpy_function(write_down, [batch["id"]], "float32"), [])


if __name__ == "__main__":
    flags.DEFINE_bool("by_batch", False, "")
    flags.DEFINE_bool("contrary", False, "")
    flags.DEFINE_float("step_secs", 0, "")
    Towers().start()
