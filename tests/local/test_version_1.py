"""Runs go on from what version 1 stored."""

import json

import numpy as np
import pyarrow.parquet
import pytest

from support import counting, records, stored
from yarn_bootstrap import api, storage
from yarn_bootstrap.data.mnist import SAMPLE, MnistReader
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.protocol.status import blank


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
    status = api.predict(
        folder / "model", folder / "converted", folder / "scores", keep=["id"], workers=1, overwrite=True
    )
    assert (status["state"], status["records"], status["model"]) == ("succeeded", 2, f"{folder}/model/1")
    assert pyarrow.parquet.read_table(folder / "scores").to_pydict() == {"id": [1, 2], "score": [13 * 784, 26 * 784]}


def status(run_id, address="unix:/elsewhere", host="another-machine", **known):
    return blank(run_id, supervisor={"address": address, "host": host}, **known)


def test_what_release_0_1_0_stored_still_opens(user):
    task = {"role": "worker", "index": 0, "host": "node7", "port": 1, "pid": 2, "step": 9, "state": "done"}
    later = ("gauges", "page", "tensorboard", "provenance")
    old = {key: value for key, value in status("local_1", state="succeeded", tasks=[task]).items() if key not in later}
    entry = {"id": "local_1", "name": "old", "address": "", "ckp_dir": f"{user.folder}/model", "python": ""}
    for path, content in [
        ("model/_runs/000001.json", json.dumps(old | entry | {"version": 1, "exit_code": 0, "updated": 0})),
        ("state/runs/local_1.json", json.dumps(entry | {"state": "succeeded", "started": 0})),
        ("state/logs/local_1/worker_0.log", "hello\n"),
    ]:
        storage.write_bytes(f"{user.folder}/{path}", content.encode())

    assert user("wait", "old").succeeded()["tasks"] == user("status", "model").json["tasks"] == [task]
    assert [line["text"] for line in user("logs", "old").json["lines"]] == ["hello"]
