"""The shipped jobs on YARN."""

import getpass
import uuid

import keras
import numpy as np
import pytest

from support.counting import saved
from support.digits import write_sample_as_idx
from support.events import scalars
from support.runs import ON_NODE
from yarn_bootstrap import storage

SUMMARIES = {"softmax": "", "replica": "/worker-0", "portable": ""}


@pytest.mark.slow
@pytest.mark.parametrize("job", ["softmax", "replica", "portable", "sequence"])
def test_it_learns_from_hdfs_and_relative_paths_are_in_the_home_there(job, user, hadoop, tmp_path):
    folder = uuid.uuid4().hex
    uri = f"{hadoop.default_fs}/user/{getpass.getuser()}/{folder}"
    write_sample_as_idx(f"{uri}/mnist")

    flags = ["--data_dir", f"{folder}/mnist", "--ckp_dir", f"{folder}/logs", "--train_steps", "400"]
    status = user("submit", job, *ON_NODE, "--", *flags).succeeded()

    assert status["metrics"]["test_accuracy"] > 0.85
    assert status["ckp_dir"] == f"{uri}/logs"
    steps = [
        int(e.uri.removesuffix(".index").rpartition("-")[2])
        for e in storage.listdir(f"{uri}/logs")
        if e.uri.endswith(".index")
    ]
    assert max(steps) >= 400
    if job in SUMMARIES:
        assert scalars(f"{uri}/logs{SUMMARIES[job]}")
    assert not (tmp_path / folder).exists()


@pytest.mark.slow
@pytest.mark.parametrize("name, least", [("ymnist", 0.85), ("convnet", 0.9)])
def test_shipped_jobs_learn_on_yarn(user, hdfs_dir, name, least):
    flags = ["--update=local", "--epochs=60" if name == "ymnist" else "--epochs=6", f"--ckp_dir={hdfs_dir}/model"]
    assert user("submit", name, *ON_NODE, "--", *flags).succeeded()["metrics"]["test_accuracy"] > least


@pytest.mark.slow
def test_convnet_learns_on_yarn(user, hdfs_dir):
    user("data", "mnist", f"{hdfs_dir}/mnist")
    flags = [f"--data_dir={hdfs_dir}/mnist", f"--ckp_dir={hdfs_dir}/model", "--epochs=5"]

    status = user("submit", "convnet", *ON_NODE, "--", *flags).succeeded()

    assert status["metrics"]["test_accuracy"] > 0.93 and status["examples"] == 5 * 4000
    copy = user.folder / "model.keras"
    copy.write_bytes(storage.read_bytes(f"{hdfs_dir}/model/model-{status['global_step']}.keras"))
    assert np.array_equal(keras.saving.load_model(copy).weights[0].numpy(), saved(status["ckp_dir"])["model/0"])
