"""The model of keyed_model.py under ParameterServerStrategy, on a hashed table, with its data in memory."""

import baselines
import keyed_model as model
import tensorflow as tf


def parameter_server(rows: int, steps: int, steps_a_call: int) -> float:
    coordinator = baselines.serve_or_coordinate()

    def variable(shape: list[int], ps: int) -> tuple[tf.Variable, tf.Variable]:
        """With Adagrad's accumulator beside it. Both are made where they live."""
        with tf.device(f"/job:ps/task:{ps}"):
            return tf.Variable(tf.random.uniform(shape, -0.05, 0.05)), tf.Variable(tf.fill(shape, 0.1))

    table = [variable([rows // 2, model.WIDTH], ps) for ps in range(2)]
    shapes = [[model.IDS * model.WIDTH, model.HIDDEN], [model.HIDDEN], [model.HIDDEN, 1], [1]]
    dense, records = [variable(shape, 0) for shape in shapes], model.records(rows)

    def dataset() -> tf.data.Dataset:
        batches = tuple(each.reshape(-1, model.BATCH, *each.shape[1:]) for each in records)
        return tf.data.Dataset.from_tensor_slices(batches).shuffle(1000).repeat().prefetch(4)

    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> None:
        with tf.GradientTape() as tape:
            found = tf.nn.embedding_lookup([shard for shard, _ in table], batch[0] % rows)
            hidden = tf.nn.relu(tf.reshape(found, [model.BATCH, -1]) @ dense[0][0] + dense[1][0])
            logits = (hidden @ dense[2][0] + dense[3][0])[:, 0]
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(batch[1], logits))
        pairs = [*table, *dense]
        for (weight, sums), change in zip(pairs, tape.gradient(loss, [each for each, _ in pairs]), strict=True):
            where = {"var": weight.handle, "accum": sums.handle, "lr": model.RATE}
            if isinstance(change, tf.IndexedSlices):
                ids, places = tf.unique(change.indices)
                summed = tf.math.unsorted_segment_sum(change.values, places, tf.size(ids))
                tf.raw_ops.ResourceSparseApplyAdagrad(**where, grad=summed, indices=ids)
            else:
                tf.raw_ops.ResourceApplyAdagrad(**where, grad=change)

    return baselines.timed(baselines.scheduler(coordinator, dataset, step, steps_a_call), steps)
