"""Ordinary TensorFlow code for test_plugin.py. One process imports TensorFlow, and forks for each scenario."""

import atexit
import json
import os
import random
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.lib.io import tf_record

from yarn_bootstrap import storage
from yarn_bootstrap.storage import plugin, retry

gfile, v1 = tf.io.gfile, tf.compat.v1
kept = []  # objects that live until the interpreter ends


def write_records(uri, count=3000, options=None):
    choose = random.Random(count)
    records = [choose.randbytes(choose.randrange(2000)) for _ in range(count)]
    with tf.io.TFRecordWriter(uri, options) as writer:
        for record in records:
            writer.write(record)
    return records


def steps(folder):
    events = [event for uri in gfile.glob(f"{folder}/*tfevents*") for event in v1.train.summary_iterator(uri)]
    return [event.step for event in events if event.HasField("summary")]


def scalar():
    return v1.Summary(value=[v1.Summary.Value(tag="loss", simple_value=1)])


def files_as_on_local_disk(root, local):
    def observe(top):
        def outcome(action, *names):
            try:
                return repr(action(*(f"{top}/{name}" for name in names))).replace(top, "")
            except tf.errors.OpError as error:
                return type(error).__name__

        def write(uri, mode="w", text="text"):
            with gfile.GFile(uri, mode) as file:
                file.write(text)

        def read(uri):
            return gfile.GFile(uri).read()

        def glob(pattern):
            return sorted(gfile.glob(pattern))

        patterns = ["*", "*/*", "a/?", "a/[^x]", "a/[x-y]", "*/b/*", "*/x", "a/x", "a/none", "none/*", "a/x/*", "a/\\*"]
        script = [
            *[(gfile.makedirs, "a/b"), (gfile.mkdir, "c"), (gfile.mkdir, "c")],
            *[(write, name) for name in ("a/x", "a/y", "a/.hidden", "a/b/é z", "c/x", "a/*", "a")],
            *[(lambda uri: write(uri, "a", "more"), name) for name in ("a/x", "a/x", "a/new")],
            *[(action, name) for action in (read, gfile.exists, gfile.isdir) for name in ("a/x", "a/new", "a", "none")],
            *[(glob, pattern) for pattern in patterns],
            *[(lambda uri: sorted(gfile.listdir(uri)), name) for name in ("a", "a/", "none")],
            *[(gfile.copy, "a/x", "c/copy"), (gfile.rename, "a/y", "c/copy"), (gfile.rename, "a/y", "c/y")],
            *[(lambda old, new: gfile.rename(old, new, overwrite=True), "c/copy", "c/x"), (read, "c/../c//x")],
            *[(lambda uri: gfile.stat(uri).length, "c/x"), (gfile.remove, "c/x"), (gfile.remove, "c/x")],
            *[(gfile.remove, "a"), (gfile.rmtree, "a"), (gfile.rmtree, "a"), (glob, "*/*")],
        ]
        return [(names, outcome(action, *names)) for action, *names in script]

    differences = [pair for pair in zip(observe(root), observe(local), strict=True) if pair[0] != pair[1]]
    assert not differences, differences
    assert storage.read_bytes(f"{root}/c/y") == b"text"


def records(root):
    written = write_records(f"{root}/part-0") + write_records(f"{root}/part-1", 5)
    dataset = tf.data.TFRecordDataset(tf.data.Dataset.list_files(f"{root}/part-*", shuffle=False))
    assert list(next(iter(dataset.batch(10_000))).numpy()) == written
    packed = write_records(f"{root}/packed", 500, "GZIP")
    assert list(tf.data.TFRecordDataset(f"{root}/packed", "GZIP").as_numpy_iterator()) == packed
    with tf.Graph().as_default():
        queue = v1.train.string_input_producer(tf.io.matching_files(f"{root}/part-*"), 1, shuffle=False)
        batch, read = v1.TFRecordReader().read_up_to(queue, 100).values, []
        with v1.train.MonitoredTrainingSession() as session:
            while not session.should_stop():
                read += list(session.run(batch))
    assert read == written
    storage.write_bytes(f"{root}/cut", storage.read_bytes(f"{root}/part-0")[:-3])
    with pytest.raises(tf.errors.DataLossError):
        list(tf.data.TFRecordDataset(f"{root}/cut").batch(10_000))


def large_file(root):
    data = random.Random(1).randbytes(2**20 + 1) * 70  # more than a writer holds back
    with gfile.GFile(f"{root}/file", "wb") as file:
        file.write(data)
    assert tf.io.read_file(f"{root}/file").numpy() == data
    choose = random.Random(2)
    with gfile.GFile(f"{root}/file", "rb") as file:
        for _ in range(20):
            offset, size = choose.randrange(len(data)), choose.randrange(2**22)
            file.seek(offset)
            assert file.read(size) == data[offset : offset + size]


def shared_reader(root):
    written = write_records(f"{root}/file")
    offsets = np.cumsum([0] + [len(record) + 16 for record in written])
    with ThreadPoolExecutor(4) as pool:
        reader = tf_record.tf_record_random_reader(f"{root}/file")
        chosen = random.Random(1).sample(range(len(written)), 100)
        assert list(pool.map(lambda i: reader.read(int(offsets[i]))[0], chosen)) == [written[i] for i in chosen]


def sharded_checkpoint(root):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    cluster = tf.train.ClusterSpec({"ps": addresses[:2], "worker": addresses[2:]})
    children = []
    for index in range(2):
        children.append(os.fork())
        if not children[-1]:
            tf.distribute.Server(cluster, "ps", index).join()
    try:
        server = tf.distribute.Server(cluster, "worker", 0)
        for expected in (1, 2):
            with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(cluster=cluster)):
                step = v1.train.get_or_create_global_step()
                weights = [v1.get_variable(name, initializer=tf.zeros([600, 600])) for name in "ab"]
                train = [step.assign_add(1)] + [weight.assign_add(tf.ones([600, 600])) for weight in weights]
                with v1.train.MonitoredTrainingSession(server.target, checkpoint_dir=root) as session:
                    assert all((value == expected).all() for value in session.run(train))
            v1.Session.reset(server.target)  # so that the values can come back only from the checkpoint
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
    latest = tf.train.latest_checkpoint(root)
    assert latest == f"{root}/model.ckpt-2"
    assert gfile.glob(f"{latest}.data*") == [f"{latest}.data-0000{shard}-of-00002" for shard in (0, 1)]
    assert (tf.train.load_variable(latest, "b") == 2).all()
    assert not [entry for entry in storage.listdir(root) if entry.is_dir or "tmp" in storage.name(entry.uri)]


def saved_model(root):
    model = tf.Module()
    model.weight = tf.Variable([2.0, 3.0])
    model.scale = tf.function(lambda x: x * model.weight, input_signature=[tf.TensorSpec([])])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model), f"{root}/checkpoints", max_to_keep=1)
    manager.save()
    manager.save()
    assert gfile.glob(f"{root}/checkpoints/*.index") == [f"{root}/checkpoints/ckpt-2.index"]
    model.weight.assign([0, 0])
    manager.restore_or_initialize()
    tf.saved_model.save(model, f"{root}/model")
    loaded = tf.saved_model.load(f"{root}/model")
    assert list(loaded.scale(2.0)) == [4, 6]


def summaries(root):
    writer = tf.summary.create_file_writer(f"{root}/v2")
    for step in range(3):
        with writer.as_default():
            tf.summary.write("loss", 1.0, step)
        writer.flush()
        assert steps(f"{root}/v2") == list(range(step + 1))
    with tf.Graph().as_default():
        old = v1.summary.FileWriter(f"{root}/v1")
    old.add_summary(scalar(), 6)
    old.flush()
    follower = v1.train.summary_iterator(gfile.glob(f"{root}/v1/*")[0])
    assert [event.step for event in follower] == [0, 6]
    old.add_summary(scalar(), 7)
    old.close()
    assert [event.step for event in follower] == [7]


def leave_everything_open(root):
    write_records(f"{root}/input")
    endless = tf.data.Dataset.from_tensors(f"{root}/input").repeat()
    kept.append(iter(endless.interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=4).batch(500).prefetch(200)))
    kept.append(tf.summary.create_file_writer(f"{root}/v2"))
    with kept[-1].as_default():
        tf.summary.write("loss", 1.0, 5)
    with tf.Graph().as_default():
        kept.append(v1.summary.FileWriter(f"{root}/v1"))
    kept[-1].add_summary(scalar(), 6)
    kept.append(gfile.GFile(f"{root}/log", "w"))
    kept[-1].write("last words")
    kept.append(tf.io.TFRecordWriter(f"{root}/packed", "GZIP"))
    kept[-1].write(b"record")
    next(kept[0])


def nothing_was_lost(root):
    assert (steps(f"{root}/v2"), steps(f"{root}/v1")) == ([5], [6])
    assert gfile.GFile(f"{root}/log").read() == "last words"
    assert list(tf.data.TFRecordDataset(f"{root}/packed", "GZIP").as_numpy_iterator()) == [b"record"]


def drop_busy_iterators(root):
    write_records(f"{root}/input")
    for _ in range(10):
        iterator = iter(tf.data.TFRecordDataset([f"{root}/input"] * 99, num_parallel_reads=3).batch(99).prefetch(999))
        assert next(iterator).shape == [99]
        del iterator


def errors(root):
    with pytest.raises(tf.errors.NotFoundError, match=f"{root}/absent"):
        next(iter(tf.data.TFRecordDataset(f"{root}/absent")))
    with pytest.raises(tf.errors.PermissionDeniedError, match=f"user=guest.*{root}/file"):
        tf.io.write_file(f"{root}/file", "x")


def unavailable(root):
    for action in (gfile.exists, gfile.glob, tf.io.read_file, tf.io.TFRecordWriter):
        with pytest.raises(tf.errors.DeadlineExceededError, match=f"{root}/file"):
            action(f"{root}/file")


def write_blocks(root):
    tf.io.write_file(f"{root}/file", b"x" * 3 * 2**20)


def write_breaks(root):
    with mock.patch.dict(os.environ, {retry.VARIABLE: "60"}):  # libhdfs needs seconds to start its JVM
        gfile.exists(root)
    with pytest.raises(tf.errors.DeadlineExceededError, match=f"{root}/file"):
        write_blocks(root)


def interrupted(root):
    threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        gfile.exists(f"{root}/file")


def resources():
    return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]


def main():
    before = resources()
    plugin.register()
    plugin.register()
    print(json.dumps([before, resources()]), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(request["environment"])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(120)  # a hang ends the scenario
        globals()[request["name"]](*request["arguments"])
        if request["as_task"]:
            atexit._run_exitfuncs()
            os._exit(0)
        return


if __name__ == "__main__":
    main()
