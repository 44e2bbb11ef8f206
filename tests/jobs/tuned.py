"""Ymnist for sweeps. It can be slowed, made to fail, and held back while the file in HOLD exists."""

import os
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS
from yarn_jobs.ymnist import Ymnist

tf.flags.DEFINE_float("pause", 0, "seconds after each step")
tf.flags.DEFINE_float("hold_above", 0, "HOLD is only for a higher learning rate")
tf.flags.DEFINE_string("needs", "", "a file")


class Pace(tf.train.SessionRunHook):
    def after_run(self, *_):
        is_held = FLAGS.learning_rate > FLAGS.hold_above and Path(os.environ.get("HOLD", "/none")).exists()
        time.sleep(0.3 if is_held else FLAGS.pause)


class Tuned(Ymnist):
    def session(self, server, **how):
        if FLAGS.needs:
            Path(FLAGS.needs).read_text()
        return super().session(server, hooks=[Pace()], **how)


if __name__ == "__main__":
    Tuned().start()
