"""The model of the `clicks` job under ParameterServerStrategy, with its data in memory and sharded tables."""

import itertools

import baselines
import pyarrow.parquet
import tensorflow as tf

BATCH, WIDTH, RATE = 256, 16, 0.1
CATEGORIES = ["user_id", "ad_id", "site", "device", "hour"]
CROSSES = [["site", "device"], ["ad_id", "device"]]


def parameter_server(data: str, steps: int, buckets: int, steps_a_call: int) -> float:
    coordinator = baselines.serve_or_coordinate()
    table = pyarrow.parquet.read_table(f"{data}/train.parquet")
    fill = {"site": "", "device": "", "price": 1.0}
    columns = {name: table[name].fill_null(fill.get(name, 0)).to_numpy() for name in [*CATEGORIES, "price", "clicked"]}
    rows = len(table) // BATCH * BATCH

    def variable(shape: list[int], ps: int) -> tuple[tf.Variable, tf.Variable]:
        """With Adagrad's accumulator beside it. Both are made where they live."""
        with tf.device(f"/job:ps/task:{ps}"):
            return tf.Variable(tf.random.uniform(shape, -0.01, 0.01)), tf.Variable(tf.fill(shape, 0.001))

    wide, deep = ([variable([buckets // 2, width], ps) for ps in range(2)] for width in (1, WIDTH))
    sizes = itertools.pairwise([len(CATEGORIES) * WIDTH + 1, 64, 32, 1])
    dense = [variable(shape, layer % 2) for layer, (n, m) in enumerate(sizes) for shape in ([n, m], [m])]

    def shuffled(whole: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        order = tf.reshape(tf.random.shuffle(tf.range(rows)), [-1, BATCH])
        return {name: tf.gather(column, order) for name, column in whole.items()}

    def dataset() -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(columns).repeat().map(shuffled).unbatch().prefetch(4)

    def look_up(shards: list[tuple[tf.Variable, tf.Variable]], keys: list[tf.Tensor]) -> tf.Tensor:
        ids = tf.strings.to_hash_bucket_fast(tf.stack(keys, axis=1), buckets)
        found = tf.nn.embedding_lookup([shard for shard, _ in shards], ids)
        return tf.reshape(found, [-1, len(keys) * shards[0][0].shape[1]])

    def step(batch: dict[str, tf.Tensor]) -> None:
        text = {n: batch[n] if batch[n].dtype == tf.string else tf.strings.as_string(batch[n]) for n in CATEGORIES}
        keys = {name: f"{name}=" + value for name, value in text.items()}
        crosses = [tf.strings.join([keys[name] for name in cross], "&") for cross in CROSSES]
        with tf.GradientTape() as tape:
            price = tf.math.log1p(tf.cast(batch["price"], tf.float32))[:, None]
            values = tf.concat([look_up(deep, [*keys.values()]), price], 1)
            for layer in range(3):
                values = (tf.nn.relu(values) if layer else values) @ dense[2 * layer][0] + dense[2 * layer + 1][0]
            logits = tf.reduce_sum(look_up(wide, [*keys.values(), *crosses]), 1) + values[:, 0]
            labels = tf.cast(batch["clicked"], tf.float32)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        pairs = [*wide, *deep, *dense]
        for (weight, sums), change in zip(pairs, tape.gradient(loss, [each for each, _ in pairs]), strict=True):
            where = {"var": weight.handle, "accum": sums.handle, "lr": RATE}
            if isinstance(change, tf.IndexedSlices):
                ids, places = tf.unique(change.indices)
                summed = tf.math.unsorted_segment_sum(change.values, places, tf.size(ids))
                tf.raw_ops.ResourceSparseApplyAdagrad(**where, grad=summed, indices=ids)
            else:
                tf.raw_ops.ResourceApplyAdagrad(**where, grad=change)

    return baselines.timed(baselines.scheduler(coordinator, dataset, step, steps_a_call), steps)
