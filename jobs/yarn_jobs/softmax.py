"""Softmax regression on MNIST, with tf.data and a stock MonitoredTrainingSession."""

import math

import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS, Evaluation, YarnBootstrap, open_mnist, training_flags

training_flags(batch_size=128, learning_rate=0.5, train_steps=1000)


class EvaluateAtEnd(tf.train.SessionRunHook):
    def __init__(self, job: YarnBootstrap, evaluation: Evaluation) -> None:
        self.job, self.evaluation = job, evaluation

    def end(self, session: tf.Session) -> None:
        with self.job.busy():
            self.job.report(**self.evaluation.run(session))


class Softmax(YarnBootstrap):
    def worker_do(self, server: tf.train.Server, cluster_spec: tf.train.ClusterSpec, task_id: int) -> None:
        train, test = open_mnist(FLAGS.data_dir)
        batch = tf.data.make_one_shot_iterator(train.tf_dataset(FLAGS.batch_size)).get_next()

        weights = tf.get_variable("weights", [784, 10], initializer=tf.initializers.zeros())
        biases = tf.get_variable("biases", [10], initializer=tf.initializers.zeros())
        logits = tf.matmul(tf.cast(batch["image_raw"], tf.float32) / 255, weights) + biases
        correct = tf.equal(tf.argmax(logits, 1), batch["label"])

        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=batch["label"], logits=logits))
        optimizer = tf.train.GradientDescentOptimizer(FLAGS.learning_rate)
        train_op = optimizer.minimize(loss, tf.train.get_or_create_global_step())
        tf.summary.scalar("loss", loss)
        tf.summary.scalar("accuracy", tf.reduce_mean(tf.cast(correct, tf.float32)))

        config = tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{task_id}"])
        config.gpu_options.allow_growth = True
        with tf.train.MonitoredTrainingSession(
            master=server.target,
            is_chief=task_id == 0,
            checkpoint_dir=FLAGS.ckp_dir,
            scaffold=tf.train.Scaffold(saver=tf.train.Saver(sharded=True, max_to_keep=FLAGS.keep_checkpoints)),
            hooks=[tf.train.StopAtStepHook(last_step=FLAGS.train_steps or math.inf), tf.train.NanTensorHook(loss)],
            chief_only_hooks=[EvaluateAtEnd(self, Evaluation(test, batch, test_accuracy=correct))],
            save_checkpoint_secs=FLAGS.checkpoint_secs or 60,
            log_step_count_steps=None,
            config=config,
        ) as session:
            while not session.should_stop():  # the end of --epochs ends the `with` block too
                session.run(train_op)


if __name__ == "__main__":
    Softmax().start()
