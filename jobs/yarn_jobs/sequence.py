"""A recurrent classifier, written as a TensorFlowOnSpark `map_fun`.

A row is two ids, timesteps x features numbers (in one list, or a column each), and a label. MNIST will do too, and is
the default: each digit is then 28 timesteps of 28 pixels.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from absl import flags

from yarn_bootstrap import FLAGS, open_data, open_mnist, start_map_fun, training_flags

training_flags(batch_size=64, learning_rate=0.005, train_steps=500)
flags.DEFINE_integer("timesteps", 28, "Timesteps in a row.", lower_bound=1)
flags.DEFINE_integer("classes", 10, "Labels are from 0 to one less than this.", lower_bound=2)
flags.DEFINE_integer("units", 64, "The size of the recurrent state.", lower_bound=1)


def gru(sequences: tf.Tensor, units: int) -> tf.Tensor:
    """The last state of a gated recurrent unit."""
    inputs = sequences.shape[2] + units
    gates, proposal = tf.get_variable("gates", [inputs, 2 * units]), tf.get_variable("proposal", [inputs, units])
    gate_biases = tf.get_variable("gate_biases", [2 * units], initializer=tf.initializers.ones())

    def advance(state: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
        keep, recall = tf.split(tf.sigmoid(tf.concat([features, state], 1) @ gates + gate_biases), 2, 1)
        return keep * state + (1 - keep) * tf.tanh(tf.concat([features, recall * state], 1) @ proposal)

    return tf.foldl(advance, tf.transpose(sequences, [1, 0, 2]), tf.zeros([tf.shape(sequences)[0], units]))


def map_fun(args: Any, ctx: Any) -> None:
    cluster, server = ctx.start_cluster_server()
    if ctx.job_name == "ps":
        server.join()

    train, test = open_data(args.data_dir) if args.data_dir else open_mnist()
    if digits := len(train.features) == 2:  # an image and a label
        train, test = open_mnist(args.data_dir)
    feed = ctx.get_data_feed(data=train)
    # TFRecord features have no order of their own, so a name or a list says more than a place.
    label = "label" if "label" in feed.columns else feed.columns[-1]
    lists = [name for name in feed.columns if train.features[name].shape]
    values = lists or [name for name in feed.columns[2:] if name != label]

    def arrays(columns: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        rows = len(columns[label])
        numbers = [np.asarray(columns[name], np.float32).reshape(rows, -1) for name in values]
        if not (count := sum(each.shape[1] for each in numbers)) or count % args.timesteps:
            raise ValueError(f"a row's {count} numbers do not divide into --timesteps {args.timesteps}")
        return np.hstack(numbers).reshape(rows, args.timesteps, -1) / (255 if digits else 1), np.array(columns[label])

    with tf.device(tf.train.replica_device_setter(worker_device=f"/job:worker/task:{ctx.task_index}", cluster=cluster)):
        tf.set_random_seed(args.seed)
        sequences = tf.placeholder(tf.float32, [None, *arrays(next(train.scan(1)))[0].shape[1:]])
        labels = tf.placeholder(tf.int64, [None])
        logits = gru(sequences, args.units) @ tf.get_variable("weights", [args.units, args.classes])
        logits += tf.get_variable("biases", [args.classes], initializer=tf.initializers.zeros())
        correct = tf.equal(tf.argmax(logits, 1), labels)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
        train_op = tf.train.AdamOptimizer(args.learning_rate).minimize(loss, tf.train.get_or_create_global_step())

    def evaluate(step_context: Any) -> None:
        if ctx.task_index == 0 and test:
            hits = [step_context.session.run(correct, {(sequences, labels): arrays(each)}) for each in test.scan(1000)]
            ctx.report(test_accuracy=np.concatenate(hits).mean())

    with tf.train.MonitoredTrainingSession(
        master=server.target,
        is_chief=ctx.task_index == 0,
        checkpoint_dir=args.ckp_dir,
        scaffold=tf.train.Scaffold(saver=tf.train.Saver(sharded=True, max_to_keep=args.keep_checkpoints)),
        hooks=[tf.train.StopAtStepHook(last_step=args.train_steps or math.inf), tf.train.NanTensorHook(loss)],
        save_checkpoint_secs=args.checkpoint_secs or 60,
        log_step_count_steps=None,
    ) as session:
        while not session.should_stop() and not feed.should_stop():
            if rows := feed.next_batch(args.batch_size):
                columns = dict(zip(feed.columns, zip(*rows, strict=True), strict=True))
                session.run(train_op, {(sequences, labels): arrays(columns)})
        feed.terminate()
        with ctx.busy():
            session.run_step_fn(evaluate)


if __name__ == "__main__":
    start_map_fun(map_fun, FLAGS)
