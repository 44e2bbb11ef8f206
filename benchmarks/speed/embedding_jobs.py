"""One model with a large table, on the data of `clicks`, written in Keras and in `worker_do`."""

import keras
import tensorflow.compat.v1 as tf

from yarn_bootstrap import FLAGS, Feature, KerasJob, YarnBootstrap, open_data, training_flags

training_flags(batch_size=256, learning_rate=0.1)
tf.flags.DEFINE_integer("rows", 2_000_000, "Of the table.")

WIDTH, HIDDEN = 16, 64
FEATURES = {name: Feature("int64") for name in ("user_id", "ad_id", "clicked")}


def ids_of(batch):
    return tf.stack([batch["user_id"] * 7919, batch["ad_id"] * 104729 + 1], 1) % FLAGS.rows


class InKeras(KerasJob):
    def data(self):
        return open_data(f"{FLAGS.data_dir}/train.parquet", FEATURES)

    def model(self):
        layers = keras.layers
        rows = [keras.Input([2], dtype="int64"), layers.Embedding(FLAGS.rows, WIDTH), layers.Flatten()]
        model = keras.Sequential([*rows, layers.Dense(HIDDEN, "relu"), layers.Dense(1)])
        model.compile(keras.optimizers.Adagrad(0.1), keras.losses.BinaryCrossentropy(from_logits=True))
        return model

    def prepare(self, batch):
        return ids_of(batch), batch["clicked"]


class InGraph(YarnBootstrap):
    def worker_do(self, server, cluster_spec, task_id):
        def dense(name, inputs, units):
            weights = tf.get_variable(f"{name}/weights", [inputs.shape[1], units])
            return inputs @ weights + tf.get_variable(f"{name}/biases", [units], initializer=tf.zeros_initializer())

        batch = open_data(f"{FLAGS.data_dir}/train.parquet", FEATURES)[0].shuffle_batch(FLAGS.batch_size)
        table = tf.get_variable("table", [FLAGS.rows, WIDTH], initializer=tf.random_uniform_initializer(-0.05, 0.05))
        rows = tf.reshape(tf.nn.embedding_lookup(table, ids_of(batch)), [-1, 2 * WIDTH])
        logits = dense("logit", tf.nn.relu(dense("hidden", rows, HIDDEN)), 1)[:, 0]
        labels = tf.cast(batch["clicked"], tf.float32)
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))
        train_op = self.minimize(tf.train.AdagradOptimizer(0.1), loss)
        with self.session(server, loss=loss) as session:
            while not session.should_stop():
                session.run(train_op)
