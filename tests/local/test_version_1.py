"""Runs go on from what version 1 stored."""

import numpy as np
import pyarrow.parquet
import pytest

from support import counting, records, stored
from yarn_bootstrap.data.mnist import SAMPLE, MnistReader
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables.directory import find_parts


@pytest.fixture
def folder(user):
    return stored.restore(1, user.folder)


def test_a_checkpoint_resumes_in_the_middle_of_its_epoch(user, folder):
    assert user("wait", "sums").succeeded()["export_dir"] == f"{folder}/model/1"
    flags = ["--epochs", 1, "--ckp_dir", "checkpoints", "--export_dir", "model"]
    status = user("run", "sums.py", "--workers", 1, "--evaluator", "--", *flags).succeeded()
    digits = records.read_all(MnistReader(make_plan(find_parts([SAMPLE]).train)))
    ink = np.bincount(digits["label"], digits["image_raw"].sum(axis=1))
    assert counting.saved(folder / "checkpoints")["sums"].tolist() == ink.tolist()
    assert (status["examples"], status["export_dir"]) == (len(digits["label"]) - 1300, f"{folder}/model/2")


def test_a_keras_checkpoint_resumes_with_its_optimizer(user, folder):
    user(
        "run", "keras_line.py", "--workers", 1, "--", "--train_steps", 21, "--ckp_dir", "keras-checkpoints"
    ).succeeded()
    assert counting.saved(folder / "keras-checkpoints")["optimizer/0"] == 21


def test_an_export_scores_and_replaces_its_earlier_predictions(user, folder):
    user("predict", "model", "converted", "scores", "--keep", "id", "--workers", 1, "--overwrite").succeeded()
    assert pyarrow.parquet.read_table(folder / "scores").to_pydict() == {"id": [1, 2], "score": [13 * 784, 26 * 784]}
