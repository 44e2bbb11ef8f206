"""`--update sync`."""

import signal

import pytest

from support.counting import CLASSIC, COUNTING, held, saved, write_data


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


@pytest.mark.slow
def test_a_backup_is_not_waited_for_and_its_batches_are_counted(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--train_steps=150", "--step_secs=0.01,0.01,0.3"]
    status = user(
        "run", COUNTING, "--workers=3", "--", *flags, "--update=sync", "--replicas_to_aggregate=2"
    ).succeeded()

    by_worker = saved(status["ckp_dir"])["by_worker"]
    assert status["global_step"] == 150 and by_worker[2] < by_worker[0] / 2
    assert 0 < status["dropped_batches"] == status["examples"] // 10 - 2 * 150


def test_a_flag_that_a_job_would_ignore_is_refused(user):
    flags = ["--data_dir", write_data(user.folder / "data"), "--epochs=1", "--export_dir=out"]
    assert "cannot honour --export_dir" in user("run", COUNTING, "--", *flags).failed(2)
    assert "--evaluator needs a job that trains under" in user(
        "run", CLASSIC, "--evaluator", "--", "--last_step=9999"
    ).failed(2)
