"""Functions in the manner of TensorFlowOnSpark, with a parser of their own. Each leaves what it saw in a JSON file."""

import argparse
import contextlib
import json
from pathlib import Path

import tensorflow.compat.v1 as tf

from yarn_bootstrap import start_map_fun
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.waiting import wait_for


def tell(ctx, **seen):
    Path(f"{ctx.job_name}-{ctx.task_index}.json").write_text(json.dumps(seen, default=repr))


def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except BootstrapError as error:
        return str(error)


def rows(args, ctx):
    place = {"worker_num": ctx.worker_num, "cluster_spec": ctx.cluster_spec, "path": ctx.absolute_path("model")}
    cluster, server = ctx.start_cluster_server(1, False)
    refusals = [refusal(ctx.get_data_feed, input_mapping={"idd": "x"})] if ctx.job_name == "worker" else []
    feed = ctx.get_data_feed(True)
    if ctx.job_name == "ps":
        tell(ctx, **place)
        server.join()
        raise AssertionError("join returned")
    refusals += [
        refusal(ctx.start_cluster_server, rdma=True),
        refusal(ctx.get_data_feed, qname_in="mine"),
        refusal(ctx.get_data_feed, partition_columns=True),
        refusal(feed.next_batch, 0),
        refusal(feed.batch_results, []),
    ]
    with tf.device(tf.train.replica_device_setter(worker_device=f"/job:worker/task:{ctx.task_index}", cluster=cluster)):
        variables = [tf.Variable(tf.zeros([size])) for size in (1000, 1, 1)]
        step = tf.train.get_or_create_global_step().assign_add(1, use_locking=True)
    batches = []
    with tf.train.MonitoredTrainingSession(server.target, is_chief=ctx.task_index == 0) as session:
        while not feed.should_stop():
            batches.append(ctx.get_data_feed().next_batch(7 + len(batches) % 2))
            session.run(step)
    devices = [variable.device for variable in variables]
    tell(ctx, **place, batches=batches, refusals=refusals, devices=devices, args=vars(args), last=feed.next_batch(5))


def hand_over(args, ctx):
    """Worker 0 ends its feed early, and stays until worker 1 has had all the rest."""
    feed = ctx.get_data_feed(input_mapping={"day": "when", "id": "x"})
    if ctx.task_index == 0:
        batch = feed.next_batch(10)
        Path("began").touch()
        feed.terminate()
        wait_for("worker 1", Path("worker-1.json").exists, 120)
        tell(ctx, batches=[batch], stopped=feed.should_stop(), last=feed.next_batch(10))
    else:
        wait_for("worker 0", Path("began").exists, 120)
        batches = []
        while not feed.should_stop():
            batches.append(feed.next_batch(10))
        tell(ctx, batches=batches)


def swallow(args, ctx):
    feed = ctx.get_data_feed(partition_columns=True)
    with contextlib.suppress(ZeroDivisionError):
        while not feed.should_stop():
            tell(ctx, row=feed.next_batch(10)[0], columns=feed.columns)
            ctx.report(ratio=1 / 0)


def swallow_early(args, ctx):
    with contextlib.suppress(AttributeError):
        ctx.get_data_feed(args.mode == "train")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("function")
    parser.add_argument("--input", dest="data_dir")
    parser.add_argument("--ckp_dir")
    parser.add_argument("--verbosity")  # absl has this one too, as a number
    parser.add_argument("--data")
    args, _ = parser.parse_known_args()
    start_map_fun(globals()[args.function], args)
