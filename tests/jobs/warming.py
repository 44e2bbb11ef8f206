"""With a gradient of 1 and a momentum of 1, the slot counts the steps it remembers, and the table falls by that."""

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS, Export, YarnBootstrap, training_flags

training_flags(batch_size=1, learning_rate=1, train_steps=3)
tf.flags.DEFINE_integer("width", 2, "of `head`")
tf.flags.DEFINE_bool("extra", False, "one more variable")
tf.flags.DEFINE_integer("poison_at", -1, "the step that makes a weight NaN, which the loss does not show")
tf.flags.DEFINE_string("columns", "mine", "a flag of the job's own, named like one of ours")


class Warming(YarnBootstrap):
    def worker_do(self, server, cluster_spec, task_id):
        parts = tf.fixed_size_partitioner(cluster_spec.num_tasks("ps")) if server else None
        table = tf.get_variable("table", [6], initializer=tf.zeros_initializer(), partitioner=parts)
        head = tf.get_variable("head", initializer=np.arange(FLAGS.width, dtype=np.float32))
        if FLAGS.extra:
            tf.get_variable("extra", initializer=7.0)
        loss = tf.reduce_sum(table * tf.range(1.0, 7))
        train_op = self.minimize(tf.train.MomentumOptimizer(1.0, 1.0), loss)
        poison = head.assign(head * np.nan)
        batch = {"x": tf.placeholder(tf.float32, [None])}
        with self.session(server, loss=loss, export=Export(batch, y=batch["x"] * head[0])) as session:
            steps = 0
            while not session.should_stop():
                if steps == FLAGS.poison_at:
                    session.run(poison)
                self.report(steps=(steps := steps + 1))
                session.run(train_op)


if __name__ == "__main__":
    Warming().start()
