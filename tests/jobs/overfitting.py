"""Its test loss is least at step 150, and grows from there."""

import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS, Evaluation, YarnBootstrap, open_data, training_flags

training_flags(batch_size=10, learning_rate=1)


class Overfitting(YarnBootstrap):
    def worker_do(self, server, cluster_spec, task_id):
        train, test = open_data()
        batch = train.shuffle_batch(FLAGS.batch_size)
        weight, ids = tf.get_variable("weight", initializer=0.0), tf.cast(batch["id"], tf.float32)
        train_op = self.minimize(tf.train.GradientDescentOptimizer(1), tf.reduce_mean(0 * ids - weight))
        evaluation = Evaluation(test, batch, test_loss=tf.abs(weight - 150) + 0 * ids, test_mean_id=ids)
        with self.session(server, evaluation=evaluation) as session:
            while not session.should_stop():
                session.run(train_op)
                time.sleep(0.04)


if __name__ == "__main__":
    Overfitting().start()
