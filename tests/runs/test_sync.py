"""`--update sync`."""

import collections
import json
import signal

import numpy as np
import pytest

from support.counting import CLASSIC, COUNTING, held, saved, write_data
from support.runs import JOBS, ON_NODE
from yarn_bootstrap.supervisor.coordinator.service import Coordinator


@pytest.mark.parametrize(
    "how", [["run"], pytest.param(["submit", *ON_NODE], marks=pytest.mark.slow)], ids=["run", "submit"]
)
def test_it_equals_one_process_on_the_combined_batches(user, hdfs_dir, how):
    flags = [f"--data_dir={write_data(hdfs_dir, 307, files=5)}", "--epochs=2", f"--logs={user.folder}"]
    status = user(*how, JOBS / "together.py", "--workers=3", "--ps=2", "--", *flags, "--update=sync").succeeded()

    steps = collections.defaultdict(list)
    for log in user.folder.glob("batches-*.json"):
        for step, batch in map(json.loads, log.read_text().splitlines()):
            steps[step].append(batch)
    table, slope = np.zeros(7), 1.0
    for step in range(len(steps)):
        ids = np.concatenate(steps[step])
        error = 2 * (table[ids % 7] + slope * ids / 100 - np.sin(ids / 100)) / len(ids)
        table, slope = table - 0.1 * np.bincount(ids % 7, error, 7), slope - 0.1 * error @ ids / 100
    model = saved(status["ckp_dir"])
    assert model["table"] == pytest.approx(table, abs=1e-6) and model["slope"] == pytest.approx(slope, abs=1e-6)
    assert sorted(map(len, steps[0])) == [8, 13, 18] and len(steps[len(steps) - 1]) < 3
    assert (model["global_step"], status["examples"], status["dropped_batches"]) == (len(steps), 2 * 307, 0)


def test_it_survives_lost_workers(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=4", f"--hold={held(user.folder)}"]
    run = user.launch("run", COUNTING, "--", *flags, "--update=sync")
    for restarts, index in enumerate([1, 0]):
        run.training(restarts=restarts)
        run.signal("worker", index, signal.SIGKILL)
    run.training(restarts=2)
    (user.folder / "hold").unlink()

    model = saved(run.result().succeeded()["ckp_dir"])
    assert model["global_step"] >= 4000 / 20 and model["seen"].min() == 4
    assert model["weight/Momentum"] == pytest.approx(model["global_step"], abs=2)


def test_a_backup_is_not_waited_for_and_its_batches_are_counted(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--train_steps=150", "--step_secs=0.01,0.01,0.3"]
    status = user(
        "run", COUNTING, "--workers=3", "--", *flags, "--update=sync", "--replicas_to_aggregate=2"
    ).succeeded()

    by_worker = saved(status["ckp_dir"])["by_worker"]
    assert status["global_step"] == 150 and by_worker[2] < by_worker[0] / 2
    assert 0 < status["dropped_batches"] == status["examples"] // 10 - 2 * 150


def test_a_backup_takes_no_step_of_its_own_after_the_others_have_finished():
    coordinator = Coordinator()
    coordinator.update(0, dict.fromkeys([1, 2], "worker"))
    arrive, applied = (coordinator.methods("run")[name] for name in ("arrive", "applied"))
    assert "parts" in arrive(1, 0, 10, 1) and applied(1, 150, 1)["counted"]
    coordinator.update(0, {2: "worker"})
    assert arrive(2, 0, 10, 1) == {"round": 1, "step": 150, "counted": False}


def test_a_flag_that_a_job_would_ignore_is_refused(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=1", "--export_dir=out"]
    assert "cannot honour --export_dir" in user("run", COUNTING, "--", *flags).failed(2)
    assert "--evaluator needs a job that trains under" in user(
        "run", CLASSIC, "--evaluator", "--", "--last_step=9999"
    ).failed(2)
