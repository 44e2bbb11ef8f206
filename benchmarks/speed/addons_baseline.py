"""One task of the model of keyed_model.py on Recommenders Addons, in that library's own Python.

    PYTHON addons_baseline.py CLUSTER ROLE INDEX ROWS STEPS FOLDER

A worker writes the time of each step to FOLDER, as watched.py does.
"""

import json
import sys
import time
from pathlib import Path

import keyed_model as model
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow_recommenders_addons import dynamic_embedding

DEADLINE_SECONDS = 600


def work(server: tf.train.Server, index: int, rows: int, steps: int, folder: Path) -> None:
    def dense(name: str, inputs: tf.Tensor, units: int) -> tf.Tensor:
        weights = tf.get_variable(f"{name}/weights", [inputs.shape[1], units])
        return inputs @ weights + tf.get_variable(f"{name}/biases", [units], initializer=tf.zeros_initializer())

    records = model.records(rows)
    given = tuple(tf.placeholder(each.dtype, [None, model.BATCH, *each.shape[1:]]) for each in records)
    batches = tf.data.Dataset.from_tensor_slices(given).shuffle(1000).repeat().prefetch(4)
    ids, labels = (iterator := tf.data.make_initializable_iterator(batches)).get_next()
    devices = [f"/job:ps/replica:0/task:{ps}/CPU:0" for ps in range(2)]
    start = tf.random_uniform_initializer(-0.05, 0.05)
    table = dynamic_embedding.get_variable("ids", dim=model.WIDTH, devices=devices, initializer=start, init_size=rows)
    found = dynamic_embedding.embedding_lookup_unique(table, ids, name="rows")
    hidden = tf.nn.relu(dense("hidden", tf.reshape(found, [model.BATCH, model.IDS * model.WIDTH]), model.HIDDEN))
    loss = tf.reduce_mean(
        tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=dense("logit", hidden, 1)[:, 0])
    )
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(tf.train.AdagradOptimizer(model.RATE))
    train_op = optimizer.minimize(loss)
    keys = tf.placeholder(tf.int64, [None])
    tables = [table, *table.get_slot_variables(optimizer)]
    fill = [each.upsert(keys, tf.fill([tf.size(keys), model.WIDTH], 0.1)) for each in tables]

    with tf.Session(server.target, config=tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])) as s:
        s.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        s.run(iterator.initializer, {t: r.reshape(-1, *t.shape[1:]) for t, r in zip(given, records, strict=True)})
        for first in range(index * model.FILLED_AT_ONCE, rows, 2 * model.FILLED_AT_ONCE):
            s.run(fill, {keys: model.ids_of(np.arange(first, min(rows, first + model.FILLED_AT_ONCE)))})
        (folder / f"filled-{index}").touch()
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (folder / f"filled-{1 - index}").exists():
            if time.monotonic() > deadline:
                sys.exit(f"waited {DEADLINE_SECONDS} s for the other worker to fill its half of the table")
            time.sleep(0.01)
        step = s.make_callable(train_op)
        with (folder / f"steps-{index}").open("w") as log:
            for _ in range(steps // 2):
                step()
                log.write(f"{time.time()}\n")


def main(cluster: str, role: str, index: str, rows: str, steps: str, folder: str) -> None:
    tf.disable_eager_execution()
    spec = tf.train.ClusterSpec(json.loads(cluster))
    server = tf.train.Server(spec, role, int(index))
    if role == "ps":
        server.join()
    with tf.device(tf.train.replica_device_setter(cluster=spec, worker_device=f"/job:worker/task:{index}")):
        work(server, int(index), int(rows), int(steps), Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
