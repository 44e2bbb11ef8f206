"""How fast TensorFlow's readers are on hdfs://, as a share of their speed on local disk. The target is 0.85.

    python benchmarks/hdfs_read.py hdfs:///tmp

Uses the cluster in HADOOP_CONF_DIR. The same file is read from both places in turn, so both are in the page cache.
The exit code is 1 if a median misses the target.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable

import tensorflow as tf

from yarn_bootstrap import storage
from yarn_bootstrap.storage import plugin

TARGET = 0.85
BATCH = 100


def write_examples(path: str, count: int, size: int) -> None:
    choose = random.Random(0)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(count):
            example = tf.train.Example()
            example.features.feature["image_raw"].bytes_list.value.append(choose.randbytes(size))
            example.features.feature["label"].int64_list.value.append(choose.randrange(10))
            writer.write(example.SerializeToString())


def read_dataset(uri: str) -> int:
    return sum(batch.shape[0] for batch in tf.data.TFRecordDataset(uri).batch(BATCH))


def read_queue(uri: str) -> int:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        names = tf.queue.FIFOQueue(1, tf.string)
        size = tf.size(tf.compat.v1.TFRecordReader().read_up_to(names, BATCH).values)
        session.run(names.enqueue(uri))
        session.run(names.close())
        count = 0
        try:
            while True:
                count += session.run(size)
        except tf.errors.OutOfRangeError:
            return count


def rate(read: Callable[[str], int], uri: str, records: int) -> float:
    start = time.perf_counter()
    if (count := read(uri)) != records:
        sys.exit(f"{uri} gave {count} records, not {records}")
    return records / (time.perf_counter() - start)


def compare(read: Callable[[str], int], local: str, remote: str, records: int, rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {local: [], remote: []}
    for number in range(rounds + 1):
        for uri in (local, remote) if number % 2 else (remote, local):
            rates[uri].append(rate(read, uri, records))
    disk, hdfs = rates[local][1:], rates[remote][1:]  # the first round warms up
    return {"local": disk, "hdfs": hdfs, "ratio": [b / a for a, b in zip(disk, hdfs, strict=True)]}


def spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="an HDFS folder for one temporary file")
    parser.add_argument("--records", type=int, default=300_000)
    parser.add_argument("--record-bytes", type=int, default=784, help="default: an MNIST image")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    remote = storage.join(storage.qualify(arguments.folder, on_cluster=True), f"hdfs-read-{uuid.uuid4().hex}")
    if not remote.startswith(("hdfs://", "viewfs://")):
        parser.error(f"{arguments.folder} is not on HDFS")
    plugin.register()
    medians = []
    with tempfile.NamedTemporaryFile() as local:
        write_examples(local.name, arguments.records, arguments.record_bytes)
        storage.upload(local.name, remote)
        try:
            print(f"Records a second in batches of {BATCH}: median (least to most) of {arguments.rounds} rounds")
            for name, read in [("TFRecordDataset", read_dataset), ("TFRecordReader", read_queue)]:
                found = compare(read, local.name, remote, arguments.records, arguments.rounds)
                medians.append(statistics.median(found["ratio"]))
                print(
                    f"{name:16} local {spread(found['local'], ',.0f')}  hdfs {spread(found['hdfs'], ',.0f')}"
                    f"  ratio {spread(found['ratio'], '.2f')}  {'met' if medians[-1] >= TARGET else 'MISSED'}"
                )
        finally:
            storage.remove(remote)
    return int(min(medians) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
