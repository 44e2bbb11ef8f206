"""A table whose every sighting adds 1 to a row, so that a checkpoint shows what was trained on."""

import time

import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS, EmbeddingTable, Evaluation, Export, YarnBootstrap, open_data, training_flags

training_flags(batch_size=10)
tf.flags.DEFINE_integer("width", 2, "Of a row.")
tf.flags.DEFINE_integer("spread", 1, "Rows for each record.")
tf.flags.DEFINE_float("step_secs", 0.01, "Of a pause after each step.")


class Growing(YarnBootstrap):
    def worker_do(self, server, cluster_spec, task_id):
        train, test = open_data(FLAGS.data_dir)
        batch = train.shuffle_batch(FLAGS.batch_size)
        table = EmbeddingTable("counts", FLAGS.width, initial_scale=0)
        rows = table(batch["id"][:, None] * FLAGS.spread + tf.range(FLAGS.spread, dtype=tf.int64))
        train_op = self.minimize(tf.train.GradientDescentOptimizer(1), -tf.reduce_sum(rows))
        evaluation, export = Evaluation(test, batch, test_count=rows[:, 0, 0]), Export(batch, count=rows[:, 0, 0])
        with self.session(server, evaluation=evaluation, export=export) as session:
            while not session.should_stop():
                session.run(train_op)
                time.sleep(FLAGS.step_secs)


if __name__ == "__main__":
    Growing().start()
