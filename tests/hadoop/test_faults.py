"""Fault schedules on real YARN."""

import json
import os
import re
import signal
import sys
import time

import pytest

from support.counting import CLASSIC, COUNTING, held, saved, write_data
from support.runs import ON_NODE, alive, until
from support.yarn import application, container_of, master_of
from yarn_bootstrap import storage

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
def test_from_behind_a_firewall_a_run_is_seen_scaled_and_stopped_with_a_checkpoint(user, hadoop, hdfs_dir, job):
    """This client's certificate is another, so that the master's port is of no use to it."""
    run = user.launch("submit", COUNTING, *ON_NODE, "--workers=1", "--", *job, "--checkpoint_secs=3600")
    app_id = run.training()["id"]
    gateway = {"YARN_BOOTSTRAP_HOME": f"{user.folder}/gateway", "SKEIN_CONFIG": f"{user.folder}/gateway"}
    storage.write_bytes(f"{user.folder}/gateway/runs/{app_id}.json", json.dumps({"id": app_id}).encode())

    status = user("scale", app_id, "--workers=2", env=gateway).json
    assert (status["state"], status["wanted"]["worker"]) == ("running", 2) and "does not answer" in status["notes"][-1]
    stopped = user("stop", app_id, env=gateway).json

    assert stopped["state"] == "stopped" and saved(f"{hdfs_dir}/model")["seen"].sum() == stopped["examples"] > 0
    assert run.result().code == 3
    until("the staging directory to go", lambda: not storage.stat(storage.qualify(f".skein/{app_id}", True)), 30)


@pytest.mark.slow
def test_a_node_on_which_no_container_starts_is_named_and_costs_no_run(user, hadoop, job):
    (python := user.folder / "python").write_text(
        f'#!/bin/sh\n[ -e {user.folder}/broken ] && exit 1\nexec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    run = user.launch("submit", COUNTING, "--env", python, "--max-restarts=0", "--", *job)
    app_id = run.training()["id"]
    (user.folder / "broken").touch()
    os.killpg(container_of(run, "worker", 1), signal.SIGTERM)
    until("four failed starts", lambda: len(list(hadoop.root.glob(f"nodemanager*/log/{app_id}/*"))) >= 9)

    notes = finish(user, run)["notes"]
    assert re.match(r"a worker container on localhost:\d+ ended before its task could start", notes[0])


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
    result = user("submit", "ymnist", *ON_NODE, "--workers=4", "--worker-memory=5GiB", "--allocation-timeout=45")

    assert "still waiting for 2 worker (2 of 4 granted) after 45 s" in result.failed(75)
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
