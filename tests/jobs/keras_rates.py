"""Each step adds the learning rate to its one weight, and a callback gives each epoch another rate."""

import time

import keras
import numpy as np
import tensorflow as tf
from absl import flags

from yarn_bootstrap import FLAGS, KerasJob


def pause():
    time.sleep(FLAGS.step_secs)
    return np.float32(0)


class Rates(KerasJob):
    def prepare(self, batch):
        ones = tf.ones_like(batch["id"], tf.float32)[:, None]
        return ones, ones + tf.ensure_shape(tf.numpy_function(pause, [], "float32"), [])

    def model(self):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(1.0), lambda labels, outputs: -labels * outputs)
        return model

    def callbacks(self):
        def write_down(epoch, logs):
            logs["weight"] = self.weight.model.get_weights()[0].item()
            logs["steps"] = int(self.weight.model.optimizer.iterations)

        self.weight = keras.callbacks.LambdaCallback(on_epoch_end=write_down)
        doubling = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 2 * rate)
        return [doubling, self.weight, keras.callbacks.CSVLogger(FLAGS.log)]


if __name__ == "__main__":
    flags.DEFINE_float("step_secs", 0, "")
    flags.DEFINE_string("log", "log.csv", "")
    Rates().start()
