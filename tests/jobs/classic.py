"""A TensorFlow 1 job that uses none of our helpers, and misbehaves on request."""

import os
import sys
import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap import *  # noqa: F403

tf.flags.DEFINE_integer("batch_size", 8, "")
tf.flags.DEFINE_integer("last_step", 100, "")
tf.flags.DEFINE_float("step_secs", 0.005, "")
tf.flags.DEFINE_string("trouble", "", "what worker 1 does wrong")
tf.flags.DEFINE_string("job_name", "", "defined again, as old code does")
FLAGS = tf.flags.FLAGS


def stuck_in_the_job():
    time.sleep(3600)


def batches():
    if not FLAGS.data_dir:
        return tf.random_uniform([FLAGS.batch_size], 0, 10, tf.int64)
    _, record = tf.TFRecordReader().read(tf.train.string_input_producer(tf.gfile.Glob(FLAGS.data_dir + "/*")))
    value = tf.parse_single_example(record, {"id": tf.FixedLenFeature([], tf.int64)})["id"]
    return tf.train.shuffle_batch([value % 10], FLAGS.batch_size, capacity=100, min_after_dequeue=20)


class Classic(YarnBootstrap):  # noqa: F405
    def ps_do(self, server, cluster_spec, task_id):
        if FLAGS.trouble == "ps_raises":
            raise KeyError("the ps has a bug")
        if FLAGS.trouble == "ps_joins":
            server.join()

    def worker_do(self, server, cluster_spec, task_id):
        trouble = FLAGS.trouble if task_id == 1 else ""
        if trouble == "late":
            while int((tf.train.latest_checkpoint(FLAGS.ckp_dir) or "0").rpartition("-")[2]) < FLAGS.last_step:
                time.sleep(0.2)
        began = time.time()
        step = tf.Variable(0, name="global_step", trainable=False)
        slope, offset = tf.Variable(tf.zeros([4]), name="slope"), tf.Variable(tf.zeros([4]), name="offset")
        x = tf.cast(batches(), tf.float32)[:, None] / 10
        loss = tf.reduce_mean((slope * x + offset - (3 * x + 1)) ** 2)
        train_op = tf.train.GradientDescentOptimizer(0.5).minimize(loss, step)
        with tf.train.MonitoredTrainingSession(
            master=server.target if server else "",
            is_chief=task_id == 0,
            checkpoint_dir=FLAGS.ckp_dir,
            save_checkpoint_secs=1,
            hooks=[tf.train.StopAtStepHook(last_step=FLAGS.last_step)],
        ) as session:
            print(
                f"{FLAGS.job_name} {FLAGS.task_index} of {cluster_spec.num_tasks('worker')} waited", time.time() - began
            )
            steps = 0
            while not session.should_stop():
                session.run(train_op)
                steps += 1
                time.sleep(FLAGS.step_secs * (20 if FLAGS.trouble == "late" and task_id == 2 else 1))
                if steps == 10 and trouble == "raises":
                    raise ValueError("a bug at step ten")
                if steps == 10 and trouble == "exits":
                    os._exit(3)
                if steps == 10 and trouble == "exits_quietly":
                    os._exit(0)
                if steps == 10 and trouble == "crashes":
                    os.abort()
                if steps == 100 and FLAGS.trouble == "hangs":
                    stuck_in_the_job()
                if steps == 10 and trouble == "eats" and int(os.environ["SKEIN_RESOURCE_MEMORY"]) < 2500:
                    self.eaten = b"x" * (1 << 30)
                    time.sleep(60)
        if trouble == "raises_after":
            raise ValueError("a bug after the loop")


def main(argv):
    if FLAGS.trouble == "never_starts":
        return
    if FLAGS.trouble == "stalls_early":
        stuck_in_the_job()
    Classic().start(unused_args=argv)
    if FLAGS.trouble == "fails_at_exit" and FLAGS.task_index == 1:
        sys.exit(4)


if __name__ == "__main__":
    tf.app.run()
