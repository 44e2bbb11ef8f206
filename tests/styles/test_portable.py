"""The third way of starting it, on YARN, is in test_jobs_on_yarn.py."""

import re
import socket
import sys
from pathlib import Path

import pytest

import yarn_jobs
from support.digits import write_sample_as_idx
from support.events import saved_shapes, scalars

FILE = Path(yarn_jobs.__file__).with_name("portable.py")


@pytest.fixture(autouse=True)
def _idx_files(tmp_path):
    write_sample_as_idx(tmp_path / "mnist")


def accuracy(result):
    assert result.code == 0, result.err
    return float(re.search(r"test accuracy: (\S+)", result.out)[1])


def test_alone_with_epochs_in_place_of_the_default_steps(user, tmp_path):
    flags = ["--data_dir=mnist", "--ckp_dir=logs", "--hidden1=48", "--hidden2=24", "--epochs=6", "--batch_size=10"]
    result = user.start(sys.executable, FILE, *flags, "--learning_rate=0.03").result()

    assert accuracy(result) > 0.88
    assert "succeeded at step 2,400" in result.out
    assert saved_shapes(tmp_path / "logs")["hidden2/weights"] == [48, 24]
    losses = scalars(tmp_path / "logs")["loss"]
    assert min(losses) < losses[0] / 4


def test_from_the_four_variables(user, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ps, worker = (f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second))
    command = [sys.executable, FILE, "--data_dir=mnist", "--ckp_dir=logs", "--train_steps=400"]
    place = {"TASK_INDEX": "0", "PS_HOSTS": ps, "WORKER_HOSTS": worker}
    tasks = [user.start(*command, env=place | {"JOB_NAME": role}) for role in ("ps", "worker")]

    lead, chief = (task.result() for task in tasks)
    assert chief.code == 0, chief.err
    assert accuracy(lead) > 0.87
    assert (tmp_path / "logs" / "model.ckpt-400.index").exists()
    assert "loss" in scalars(tmp_path / "logs")
