"""What must hold of every run's steps, inputs, output and processes."""

import json
import math
import os
import signal
import subprocess

import pytest
import tensorflow as tf

from support.counting import COUNTING, held, write_data
from support.runs import COMMAND, alive, until
from yarn_bootstrap import api

HEAD = """
import os, pathlib, subprocess, time
import tensorflow.compat.v1 as tf
from yarn_bootstrap import FLAGS, YarnBootstrap, open_data, storage, training_flags
from yarn_bootstrap.task import context
training_flags(batch_size=10, learning_rate=0.1)
"""


def job(user, work, before=""):
    body = "".join(f"        {line}\n" for line in work.strip().splitlines())
    text = f"{HEAD}{before}\nclass Job(YarnBootstrap):\n    def worker_do(self, server, spec, index):\n{body}"
    (user.folder / "job.py").write_text(f"{text}Job().start()\n")
    return "job.py"


@pytest.mark.slow
def test_the_step_counts_every_batch_and_each_checkpoint_holds_the_step_of_its_name(user):
    work = """
step, weight = tf.train.get_or_create_global_step(), tf.get_variable("weight", initializer=0.0)
train = tf.train.GradientDescentOptimizer(0).minimize(weight * weight, step)
with self.session(server) as session:
    for _ in range(1500):
        session.run(train)
self.report(**{f"locks_{index}": train.get_attr("use_locking")})
"""
    flags = ["--checkpoint_secs=0.1", "--keep_checkpoints=99", "--ckp_dir=model"]
    status = user("run", job(user, work), "--workers=3", "--", *flags).succeeded()

    assert status["global_step"] == 4500 and list(status["metrics"].values()) == [1, 1, 1]
    prefixes = [str(path).removesuffix(".commit") for path in user.folder.glob("model/*.commit")]
    assert len(prefixes) > 3
    assert all(prefix.endswith(f"-{tf.train.load_variable(prefix, 'global_step')}") for prefix in prefixes)


def test_one_worker_lists_the_data_and_another_if_that_one_is_lost(user):
    before = """
listdir = storage.listdir
def slowly(uri, **how):
    if uri.endswith("/data"):
        with open("listings", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(1)
        if len(open("listings").readlines()) == 1:
            os.kill(os.getpid(), 9)
    return listdir(uri, **how)
storage.listdir = slowly
"""
    work = "self.report(**{str(index): sum(len(batch['id']) for batch in open_data()[0].scan(100))})"
    data = write_data(user.folder / "data")
    status = user("run", job(user, work, before), "--workers=3", "--", f"--data_dir={data}").succeeded()
    assert set(status["metrics"].values()) == {1000} and len((user.folder / "listings").read_text().split()) == 2


def test_a_worker_that_is_late_keeps_its_place_among_the_hosts(user):
    before = "while context.current().index == 1 and not os.path.exists('seen'): time.sleep(0.1)"
    work = """
if index == 2:
    hosts = FLAGS.worker_hosts.split(",")
    assert (spec.num_tasks("worker"), hosts[1], "grpc://" + hosts[FLAGS.task_index]) == (3, "0.0.0.0:0", server.target)
    pathlib.Path("seen").touch()
while not os.path.exists("seen"):
    time.sleep(0.1)
"""
    waits = job(user, work, before + "\nif context.current().index == 0: time.sleep(1)")
    user("run", waits, "--workers=3", "--min-workers=2").succeeded()


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.own_import
def test_no_process_outlives_a_run_and_its_json_has_no_nan(user):
    work = """
child = subprocess.Popen(["sh", "-c", "setsid sleep 600 & echo $! > grandchild; sleep 600"], start_new_session=True)
self.report(child=child.pid, precision=float("nan"), ratio=float("inf"))
time.sleep(0.5)
"""
    result = user("run", job(user, work), "--workers=1", "--ps=0", "--", "--ckp_dir=model")

    metrics = strict(result.out)["metrics"]
    assert not alive(int(metrics.pop("child"))) and not alive(int((user.folder / "grandchild").read_text()))
    assert metrics == {"precision": None, "ratio": None}
    assert strict((user.folder / "model/_runs/000001.json").read_text())["metrics"]["precision"] is None
    assert math.isnan(api.status(str(user.folder / "model"))["metrics"]["precision"])


@pytest.mark.slow
def test_the_next_command_clears_what_a_killed_one_left(user, tmp_path_factory):
    user.env["TMPDIR"] = str(temporary := tmp_path_factory.mktemp("t"))
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=1"]
    run = user.launch("run", COUNTING, "--", *flags, f"--hold={held(user.folder)}")
    tasks = run.training()["tasks"]
    writer = user.start(*COMMAND, "data", "clicks", "out/clicks", "--rows=90000000")
    until("a file", lambda: list(user.folder.glob("out/.unfinished-*/new/*")))
    for started in (run, writer):
        os.kill(started.process.pid, signal.SIGKILL)
        started.process.wait(10)
    until("the tasks to end", lambda: not any(alive(task["pid"]) for task in tasks))
    assert list(temporary.glob("yarn-bootstrap-*"))

    user("run", COUNTING, "--", *flags).succeeded()
    assert user("data", "clicks", "out/clicks", "--rows=100").code == 0
    assert not list(temporary.glob("yarn-bootstrap-*")) and [each.name for each in user.folder.glob("out/*")] == [
        "clicks"
    ]


@pytest.mark.slow
def test_a_full_disk_is_named_and_gets_its_room_back(user):
    (user.folder / "small").mkdir()
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=1", "--records=1000000", "--ckp_dir=small/model"]
    script = 'mount -t tmpfs -o size=4m none small && { "$@"; du -sk small > used; }'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *COMMAND, "run", "--json", COUNTING, "--", *flags]
    error = json.loads(subprocess.run(command, cwd=user.folder, capture_output=True, timeout=200).stdout)["error"]

    assert f"cannot save a checkpoint in {user.folder}/small/model: its disk or quota is full" in error
    assert "OOM" not in error and int((user.folder / "used").read_text().split()[0]) < 500
