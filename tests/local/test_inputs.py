"""Each kind of input gives every record exactly once an epoch, on real processes."""

import pytest

from support.counting import COUNTING, check_exact
from support.records import write_ids, write_parquet, write_tfrecords


@pytest.mark.parametrize("adapter", ["queue", "dataset"])
def test_features_of_varying_length_stay_with_their_rows(user, adapter):
    records = [{"id": n, "echo": [n] * (1 + n % 3), "pad": b"x" * 200} for n in range(1003)]
    write_tfrecords(user.folder / "data/train/part-0", records[:500])
    write_tfrecords(user.folder / "data/train/part-1", records[500:], "snappy")
    write_tfrecords(user.folder / "data/test/part-0", records[:11])
    flags = ["--data_dir=data", "--records=1003", "--epochs=2", f"--adapter={adapter}", "--step_secs=0.02"]

    status = user("run", COUNTING, "--", *flags).succeeded()

    check_exact(status, 1003, 2, 2)
    assert status["metrics"]["test_mean_id"] == 5


def test_numpy_from_parquet_row_groups_with_test_data_elsewhere(user):
    columns = {"id": list(range(997)), "pad": [f"{n:0200}" for n in range(997)]}
    write_parquet(user.folder / "table/day=1/part-0.parquet", columns, row_group_size=50, compression="none")
    write_ids(user.folder / "held-out", [1, 2, 6], padding=3)
    flags = ["--data_dir=table", "--eval_data=held-out", "--records=997", "--epochs=2", "--step_secs=0.03"]

    status = user("run", COUNTING, "--workers=3", "--", *flags, "--adapter=numpy").succeeded()

    check_exact(status, 997, 2, 3)
    assert status["metrics"]["test_mean_id"] == 3
