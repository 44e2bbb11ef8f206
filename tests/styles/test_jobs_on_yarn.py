import getpass
import uuid

import pytest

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
