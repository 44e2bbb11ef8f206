"""Each outlet gives every record exactly once an epoch, on real processes."""

import pytest

from support.counting import COUNTING, saved, write_data
from support.records import write_ids, write_parquet, write_tfrecords


def check_exact(status, records, epochs, workers):
    model = saved(status["ckp_dir"])
    assert set(model["seen"]) == {epochs} and status["examples"] == records * epochs
    assert model["short"].max() <= epochs
    assert all(model["by_worker"][:workers]), "a worker was idle"
    return model


def test_queue_from_one_file_of_several_hdfs_blocks_with_a_slow_worker(user, hdfs_dir):
    write_data(f"{hdfs_dir}/data", records=3001, files=1, padding=2000)
    flags = [f"--data_dir={hdfs_dir}/data", f"--ckp_dir={hdfs_dir}/model", "--records=3001", "--epochs=3"]

    status = user("run", COUNTING, "--workers=3", "--", *flags, "--step_secs=0.005,0.005,0.06").succeeded()

    by_worker = check_exact(status, 3001, 3, 3)["by_worker"]
    assert by_worker[2] < min(by_worker[:2])


@pytest.mark.parametrize("outlet", ["queue", "dataset"])
def test_features_of_varying_length_stay_with_their_rows(user, outlet):
    records = [{"id": n, "echo": [n] * (1 + n % 3), "pad": b"x" * 200} for n in range(1003)]
    write_tfrecords(user.folder / "data/train/part-0", records[:500])
    write_tfrecords(user.folder / "data/train/part-1", records[500:], "snappy")
    write_tfrecords(user.folder / "data/test/part-0", records[:11])
    flags = ["--data_dir=data", "--records=1003", "--epochs=2", f"--outlet={outlet}", "--step_secs=0.02"]

    status = user("run", COUNTING, "--", *flags).succeeded()

    check_exact(status, 1003, 2, 2)
    assert status["metrics"]["test_mean_id"] == 5


def test_numpy_from_parquet_row_groups_with_test_data_elsewhere(user):
    columns = {"id": list(range(997)), "pad": [f"{n:0200}" for n in range(997)]}
    write_parquet(user.folder / "table/day=1/part-0.parquet", columns, row_group_size=50, compression="none")
    write_ids(user.folder / "held-out", [1, 2, 6], padding=3)
    flags = ["--data_dir=table", "--eval_data=held-out", "--records=997", "--epochs=2", "--step_secs=0.03"]

    status = user("run", COUNTING, "--workers=3", "--", *flags, "--outlet=numpy").succeeded()

    check_exact(status, 997, 2, 3)
    assert status["metrics"]["test_mean_id"] == 3
