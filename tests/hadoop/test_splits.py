"""Files of several HDFS blocks are shared between workers."""

import random

import numpy as np
import pytest

from support.counting import COUNTING, check_exact, write_data
from support.records import (
    open_reader,
    read_all,
    read_lists,
    write,
    write_parquet,
    write_tfrecords,
)
from support.splitting import DECOY, ID, search_for_boundaries
from yarn_bootstrap.cli.main import main
from yarn_bootstrap.data import splits


def test_files_of_several_blocks_on_hdfs(hdfs_dir, monkeypatch, capsys):
    rng = random.Random(0)
    write_tfrecords(f"{hdfs_dir}/day=1/part-0", [{"id": i, "pad": DECOY * 14} for i in range(3000)])
    write_tfrecords(
        f"{hdfs_dir}/day=1/part-1", [{"id": i, "pad": rng.randbytes(900)} for i in range(3000, 6000)], "snappy"
    )
    pads = [rng.randbytes(900) for _ in range(3000)]
    write_parquet(f"{hdfs_dir}/day=2/part-0", {"id": range(6000, 9000), "pad": pads}, row_group_size=400)
    write(f"{hdfs_dir}/_SUCCESS", b"")
    reader = open_reader(hdfs_dir)
    assert min(file.size for file in reader.plan.files) > 2 << 20
    columns = read_all(reader)
    assert columns["id"].tolist() == list(range(9000))
    assert np.bincount(columns["day"]).tolist() == [0, 6000, 3000]

    assert main(["data", "convert", f"{hdfs_dir}/day=*", f"{hdfs_dir}/_out", "--shard-mb", "3"]) == 0
    assert main(["data", "check", f"{hdfs_dir}/_out"]) == 0
    assert "9,000 records in 4 files" in capsys.readouterr().out
    search_for_boundaries(monkeypatch)
    monkeypatch.setattr(splits, "WANTED_SPLITS", 24)
    assert read_lists(f"{hdfs_dir}/_out", ID) == {"id": list(range(9000))}


@pytest.mark.slow
def test_queue_from_one_file_of_several_hdfs_blocks_with_a_slow_worker(user, hdfs_dir):
    write_data(f"{hdfs_dir}/data", records=3001, files=1, padding=2000)
    flags = [f"--data_dir={hdfs_dir}/data", f"--ckp_dir={hdfs_dir}/model", "--records=3001", "--epochs=3"]

    status = user("run", COUNTING, "--workers=3", "--", *flags, "--step_secs=0.005,0.005,0.06").succeeded()

    by_worker = check_exact(status, 3001, 3, 3)["by_worker"]
    assert by_worker[2] < min(by_worker[:2])
