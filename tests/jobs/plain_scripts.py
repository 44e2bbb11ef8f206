"""Scripts that have never heard of this package. The first argument picks one."""

import argparse
import os
import sys
import time

import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("style")
for name in ("job_name", "task_index", "ps_hosts", "worker_hosts", "model", "hold"):
    parser.add_argument(f"--{name}", default="")
args = parser.parse_args()


def pace():
    time.sleep(0.1 if os.path.exists(args.hold) else 0)  # noqa: PTH110


def done_queue():
    v1 = tf.compat.v1
    v1.disable_v2_behavior()
    v1.flags.DEFINE_string("data_dir", "", "would clash with a flag of ours")
    assert [os.environ[name] for name in ("JOB_NAME", "PS_HOSTS")] == [args.job_name, args.ps_hosts]
    cluster = v1.train.ClusterSpec({"ps": args.ps_hosts.split(","), "worker": args.worker_hosts.split(",")})
    time.sleep(2 * (args.task_index == "1"))  # the others must be able to wait for a late server
    server = v1.train.Server(cluster, args.job_name, int(args.task_index))
    with v1.device("/job:ps/task:0"):
        done = v1.FIFOQueue(9, v1.int32, shared_name="done")
    if args.job_name == "ps":
        with v1.Session(server.target) as session:
            for _ in range(cluster.num_tasks("worker")):
                session.run(done.dequeue())
        return
    with v1.device(
        v1.train.replica_device_setter(worker_device=f"/job:worker/task:{args.task_index}", cluster=cluster)
    ):
        slope = v1.Variable(0.0, name="slope")
        train_op = v1.train.GradientDescentOptimizer(0.02).minimize((slope - 3) ** 2, v1.train.create_global_step())
    leave, hooks = done.enqueue(1), [v1.train.StopAtStepHook(last_step=400)]
    chief = args.task_index == "0"
    with v1.train.MonitoredTrainingSession(
        server.target, chief, args.model, hooks=hooks, save_checkpoint_secs=1
    ) as session:
        while not session.should_stop():
            session.run(train_op)
            pace()
    v1.Session(server.target).run(leave)


def mirrored():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        slope, step = tf.Variable(0.0), tf.Variable(0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
    checkpoint, index = tf.train.Checkpoint(slope=slope, step=step), strategy.cluster_resolver.task_id
    manager = tf.train.CheckpointManager(checkpoint, args.model + "/other" * index, 3)
    checkpoint.restore(tf.train.latest_checkpoint(args.model))
    print("begins at step", step.numpy(), "with", strategy.num_replicas_in_sync, "replicas")

    @tf.function
    def train():
        gradient = strategy.reduce("MEAN", strategy.run(lambda: 2 * (slope - 3)), None)
        slope.assign_sub(0.02 * gradient)
        step.assign_add(1)

    while step.numpy() < 300:
        train()
        if step.numpy() % 10 == 0:
            manager.save()
        pace()


def coordinated():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type != "chief":
        tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
    assert resolver.cluster_spec().num_tasks("worker") == 2
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        slope = tf.Variable(0.0)

    @tf.function
    def train():
        strategy.run(lambda: slope.assign_sub(0.04 * (slope - 3)))

    for _ in range(300):
        coordinator.schedule(train)
    coordinator.join()
    tf.train.Checkpoint(slope=slope).save(f"{args.model}/ckpt")


def failing():
    sys.exit(7 if os.environ["TASK_INDEX"] == "1" else time.sleep(600))


globals()[args.style]()
