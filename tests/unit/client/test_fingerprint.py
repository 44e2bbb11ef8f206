"""When a submission counts as a repeat. The default file system is local disk here."""

import os

import pytest

from support.records import write_ids
from yarn_bootstrap.client.yarn import fingerprint
from yarn_bootstrap.data.tables.precheck import check_data
from yarn_bootstrap.protocol import job_args
from yarn_bootstrap.protocol.config import RunConfig
from yarn_bootstrap.protocol.status import blank


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))


def fingerprint_of(*args, **settings):
    config = RunConfig("job", args, **settings)
    return fingerprint.of(config, "python", {}, check_data(*job_args.data_flags(args, on_cluster=True)))


def test_what_makes_another_run(tmp_path):
    write_ids(tmp_path / "data/part-0", [1])
    write_ids(tmp_path / "side/words", [1])
    args = [f"--data_dir={tmp_path}/data", "--vocabulary", f"{tmp_path}/side", f"--ckp_dir={tmp_path}/model"]
    seen = [fingerprint_of(*args).provenance]
    write_ids(tmp_path / "model/checkpoint", [1])
    assert fingerprint_of(*args, workers=5).provenance == seen[0]

    for change in (
        lambda: os.utime(tmp_path / "data/part-0", (0, 0)),
        lambda: write_ids(tmp_path / "data/part-1", [2]),
        lambda: os.utime(tmp_path / "side/words", (0, 0)),
        lambda: args.append("--epochs=2"),
    ):
        change()
        seen.append(fingerprint_of(*args).provenance)
    seen.append(fingerprint_of(*args, set_env={"A": "1"}).provenance)
    assert len(set(seen)) == 6 and None not in seen
    assert fingerprint_of(f"--input={tmp_path}/data/part-*").provenance is None


def test_a_result_does_not_count_if_its_export_is_gone_or_it_read_other_files(tmp_path):
    write_ids(tmp_path / "data/part-0", [1])
    ours = fingerprint_of(f"--data_dir={tmp_path}/data")

    def counts(files, export=None):
        earlier = blank("a", provenance={"inputs": {"count": len(files), "files": files}}, export_dir=export)
        return ours.is_repeat_of({"made_of": ours.provenance}, earlier)

    assert counts(list(ours.inputs), str(tmp_path))
    assert not counts(list(ours.inputs), str(tmp_path / "gone"))
    assert not counts([*ours.inputs, "hdfs:///named/in/the/code"])
    assert not ours.is_repeat_of({"made_of": ours.provenance}, blank("a", state="succeeded"))  # only YARN remembers it
