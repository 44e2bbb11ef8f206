"""Fault schedules on real YARN."""

import os
import signal
import time
from pathlib import Path

import pytest

from support.counting import CLASSIC, COUNTING, held, saved, write_data
from support.runs import ON_NODE, alive, parent_of, until
from support.yarn import application

RECORDS, EPOCHS = 4000, 8


@pytest.fixture
def job(user, hdfs_dir):
    flags = [f"--data_dir={write_data(f'{hdfs_dir}/data', RECORDS)}", f"--ckp_dir={hdfs_dir}/model"]
    return [*flags, f"--records={RECORDS}", f"--epochs={EPOCHS}", "--checkpoint_secs=2", f"--hold={held(user.folder)}"]


def finish(user, run):
    (user.folder / "hold").unlink()
    status = run.result().succeeded()
    seen = saved(status["ckp_dir"])["seen"]
    assert seen.min() == EPOCHS and seen.sum() <= RECORDS * EPOCHS + 150 * status["restarts"]
    return status


def container_of(run, role, index):
    """Its process group: the task's parent is the zygote, which stays in it."""
    return os.getpgid(parent_of(run.task(role, index)["pid"]))


def master_of(hadoop, run):
    groups = [group for node in ("nodemanager0", "nodemanager1") for group in hadoop.containers(node)]
    wanted = application(hadoop, run.status()["id"])["amContainerLogs"].split("/")[-2]
    return next(g for g in groups if f"CONTAINER_ID={wanted}".encode() in Path(f"/proc/{g}/environ").read_bytes())


def test_a_run_survives_killed_tasks_a_lost_container_and_a_lost_master(user, hadoop, job):
    run = user.launch("submit", COUNTING, *ON_NODE, "--max-restarts=2", "--", *job)
    run.training()
    containers = {task["container"] for task in run.status()["tasks"]}

    run.signal("worker", 1, signal.SIGKILL)
    run.training(restarts=1)
    run.until("a checkpoint", lambda status: status["checkpoint"])
    run.signal("ps", 0, signal.SIGKILL)
    assert {task["container"] for task in run.training(restarts=2)["tasks"]} == containers

    task = run.task("worker", 0)["pid"]
    os.killpg(container_of(run, "worker", 0), signal.SIGTERM)  # as YARN preempts; the budget is spent by now
    run.training(restarts=3)
    assert run.task("worker", 0)["container"] not in containers and not alive(task)

    assert user("scale", run.name, "--workers", 3).code == 0
    run.training(workers=3)
    os.killpg(master_of(hadoop, run), signal.SIGKILL)
    run.training(workers=3, restarts=4)

    status = finish(user, run)
    lost = [restart["task"].partition(" on ")[0] for restart in status["restart_log"]]
    assert lost == ["worker 1", "ps 0", "worker 0", "the application master"]


@pytest.mark.slow
def test_training_goes_on_when_a_node_is_lost(user, hadoop, job):
    small = ["--worker-memory=2560", "--workers=3"]  # so that one node cannot hold them all beside the master
    run = user.launch("submit", COUNTING, *ON_NODE, *small, "--heartbeat-timeout=8", "--min-workers=1", "--", *job)
    run.training()
    run.until("a checkpoint", lambda status: status["checkpoint"])
    master = master_of(hadoop, run)
    node = next(node for node in ("nodemanager0", "nodemanager1") if master not in hadoop.containers(node))
    try:
        hadoop.kill(node, containers=True)
        status = run.until("the loss to be noticed", lambda status: status["restarts"])
        assert "its node is lost" in status["restart_log"][0]["cause"]
        step = status["global_step"] or 0
        run.until("steps without that node", lambda now: (now["global_step"] or 0) > step + 50)
        finish(user, run)
    finally:
        hadoop.start(node)


@pytest.mark.slow
def test_a_task_that_is_killed_for_memory_returns_with_more(user, hadoop):
    flags = ["--trouble=eats", "--last_step=1000", "--step_secs=0.02"]
    result = user("submit", CLASSIC, *ON_NODE, "--worker-memory=1792", "--", *flags)

    status = result.succeeded()
    assert "physical memory used" in status["restart_log"][0]["cause"]
    assert "ask for --worker-memory 3584MiB" in result.err
    assert "--worker-memory 3584MiB" in application(hadoop, status["id"])["diagnostics"]


@pytest.mark.slow
def test_a_full_queue_is_shown_and_ends_by_its_deadline(user, hadoop):
    result = user("submit", "ymnist", *ON_NODE, "--workers=4", "--worker-memory=5GiB", "--allocation-timeout=20")

    assert "still waiting for 2 worker (2 of 4 granted) after 20 s" in result.failed(75)
    assert "containers granted: 1 of 1 ps, 2 of 4 worker" in result.err
    until("the containers to be freed", lambda: application(hadoop, result.json["id"])["runningContainers"] <= 0, 30)


@pytest.mark.slow
def test_hdfs_may_be_away_for_a_while(user, hadoop, job):
    run = user.launch("submit", COUNTING, *ON_NODE, "--", *job)
    run.training()
    run.until("a checkpoint", lambda status: status["checkpoint"])
    hadoop.kill("namenode")
    try:
        time.sleep(20)  # the outage, which is longer than many checkpoints' pauses
    finally:
        hadoop.start("namenode")
    assert finish(user, run)["restarts"] == 0
    assert any("HDFS is unavailable" in line["text"] for line in user("logs", run.name).json["lines"])
