"""The parts of `--update local` and of a quick asynchronous step, within one process."""

import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol.messages import TaskState
from yarn_bootstrap.training.callables import Calls
from yarn_bootstrap.training.graph import ops_behind
from yarn_bootstrap.training.input.stream import Inputs
from yarn_bootstrap.training.update.fusion import fuse_gradients, fuse_reads
from yarn_bootstrap.training.update.local import LocalSteps


@pytest.fixture
def graph():
    with tf.Graph().as_default() as graph, tf.device(tf.train.replica_device_setter(1, worker_device="/job:ps")):
        yield graph


@pytest.fixture(scope="module")
def target():
    return tf.train.Server({"ps": ["127.0.0.1:0"]}).target


def start(target, weight, workers):
    """A session on a real server with its variables set, and so many workers that share it."""
    cluster = {"worker": ["address"] * workers}
    task = types.SimpleNamespace(cluster=cluster, state=TaskState(), note=lambda text: None)
    team = [LocalSteps(task) for _ in range(workers)]
    for each in team:
        each.train_op([tf.zeros([])], [weight], tf.group)
        each.build(tf.train.get_global_step(), float("inf"))
    session = tf.Session(target)
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    for each in team:
        each.open(session, tf.train.Coordinator(), Inputs())
    return session, team


@pytest.mark.parametrize("workers", [2, 8])
def test_steep_directions_stay_stable_and_flat_ones_get_every_step(graph, target, workers):
    weight = tf.get_variable("weight", initializer=[1.0, 1.0])
    average = tf.get_variable("average", initializer=1.0, trainable=False)
    loss = 40 * weight[0] ** 2 + weight[1]
    with tf.control_dependencies([average.assign(0.5 * average)]):
        train = tf.train.GradientDescentOptimizer(0.01).minimize(loss, tf.train.get_or_create_global_step())
    session, team = start(target, weight, workers)

    for _ in range(3200 // workers):
        for each in team:
            each.run_step(train, None, None, None)

    for each in team:
        each.close()
    (steep, flat), mean, step = session.run([weight, average, tf.train.get_global_step()])
    assert abs(steep) < 0.01 and step == 3200
    assert 0.6 < (1 - flat) / (0.01 * 3200) < 1  # the mean of the workers' changes would give 1 / workers
    assert 0 <= mean < 1e-3  # their sum would swing below 0


def test_a_jobs_own_queues_iterators_and_tables_work_in_the_workers_session(graph, target):
    weight = tf.get_variable("weight", initializer=0.0)
    queued = tf.train.batch([tf.train.input_producer([1.0, 2.0, 3.0], num_epochs=1, shuffle=False).dequeue()], 1)[0]
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(["a", "b", "a"]))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [10.0, 20.0]), 0.0)
    loss = weight * (queued + table.lookup(iterator.get_next()))
    train = tf.train.GradientDescentOptimizer(1).minimize(loss, tf.train.get_or_create_global_step())
    session, (worker,) = start(target, weight, 1)

    with worker.other_run(iterator.initializer, None):
        session.run(iterator.initializer)
    with pytest.raises(tf.errors.OutOfRangeError):
        for _ in range(4):
            worker.run_step(train, None, None, None)

    assert session.run(weight) == 0
    worker.close()
    assert session.run(weight) == -46


def test_a_table_that_a_step_fills_is_refused(graph, target):
    weight = tf.get_variable("weight", initializer=0.0)
    table = tf.compat.v2.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0, name="counts")
    step = tf.train.get_or_create_global_step()
    train = tf.group(table.insert(step, step), step.assign_add(1))
    with pytest.raises(UsageError, match="counts"):
        start(target, weight, 1)[1][0].run_step(train, None, None, None)


@pytest.mark.parametrize("ids", [[4, 1, 4], []])
def test_fused_gradients_are_the_same(ids):
    with tf.Graph().as_default() as graph:
        with tf.device("/cpu:1"):
            weights = [tf.get_variable(f"w{n}", shape) for n, shape in enumerate([[5, 3], [5], [3, 2], []])]
        given = tf.placeholder(tf.int64, [None])
        rows = tf.gather(weights[0], given) * tf.gather(weights[1], given)[:, None]
        plain = tf.gradients(tf.reduce_sum(rows @ weights[2]) * weights[3], weights)
        arrived = fuse_gradients(plain, weights)
        crossing = {t for op in graph.get_operations() if op.type == "SplitV" for t in op.inputs if not t.device}
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.global_variables_initializer())
            wanted, found = session.run([plain, arrived], {given: ids})
    assert repr(found) == repr(wanted) and len(crossing) == 1


def test_fused_reads_are_the_same_and_leave_initialisers_alone():
    with tf.Graph().as_default() as graph:
        with tf.device("/job:localhost/task:0/cpu:1"):
            values = [np.float32([[1, 2]]), np.float64(3), np.int64([2**40 + 1, -1]), np.float32(4)]
            weights = [tf.Variable(each, use_resource=False) for each in values]
        with tf.device("/cpu:0"):
            squares = [each * each if each.dtype.is_floating else each + 1 for each in weights]
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, early := squares[3].op)
        fuse_reads([tf.group(squares)])
        crossing = {t.name for op in ops_behind(graph, squares) for t in op.inputs if t.device != op.device}
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            for op in (weights[3].initializer, early, tf.global_variables_initializer()):
                session.run(op)
            assert [each.tolist() for each in session.run(squares)] == [[[1, 4]], 9, [2**40 + 2, 0], 16]
    assert len(crossing) == 2


def test_a_prepared_call_gives_what_the_session_gives():
    with tf.Graph().as_default(), tf.Session() as session:
        given = tf.placeholder(tf.float32, [None, 2])
        total, text, variable = tf.reduce_sum(given), tf.constant(["a"]), tf.Variable(3)
        session.run(variable.initializer)
        calls = Calls(session, session.run)
        sparse = tf.sparse.from_dense(given)
        for fetches in ({"a": [total, (total.op, total.name)], "b": text, "c": variable}, [given], [sparse, total]):
            for value in (np.ones((3, 2), "f"), np.ones((1, 2), "f"), np.ones((1, 2)), [[1, 2]]):
                assert repr(calls.run(fetches, {given: value})) == repr(session.run(fetches, {given: value}))
        with pytest.raises(ValueError, match="Cannot feed value of shape"):
            calls.run(total, {given: np.ones((2, 3), "f")})
