"""Ymnist, slowed while the file in HOLD exists, with summaries, and with text that a page must not take for markup."""

import os
import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS
from yarn_jobs.ymnist import Ymnist

tf.flags.DEFINE_string("say", "</pre><script>document.title='owned'</script><img src=x>", "")
tf.flags.DEFINE_bool("fail", False, "once HOLD is gone")


class Talk(tf.train.SessionRunHook):
    def __init__(self):
        self._writer, self._steps = tf.summary.FileWriter(f"{FLAGS.ckp_dir}/worker-{FLAGS.task_index}"), 0
        print(f"pid {os.getpid()} says {FLAGS.say}")

    def after_run(self, *_):
        self._steps += 1
        if self._steps % 20 == 1:
            summary = tf.Summary(value=[tf.Summary.Value(tag="own_steps", simple_value=self._steps)])
            self._writer.add_summary(summary, self._steps)
        if os.path.exists(os.environ["HOLD"]):  # noqa: PTH110
            time.sleep(0.05)
        elif FLAGS.fail:
            raise ValueError(FLAGS.say)


class Talking(Ymnist):
    def session(self, server, **how):
        return super().session(server, hooks=[Talk()], **how)


if __name__ == "__main__":
    Talking().start()
