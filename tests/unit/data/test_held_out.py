"""Which files and rows are for training, for validation and for testing."""

import numpy as np
import pytest

from support.in_process import Run, as_task, write_table
from yarn_bootstrap import open_data
from yarn_bootstrap.data.holdout import position_of
from yarn_bootstrap.errors import DataError, UsageError


def ids_by_part(tmp_path, **flags):
    with as_task(Run(tmp_path / "run").add(0), **{"data_dir": tmp_path / "table"} | flags):
        train, test = open_data()
        parts = (train, train.validation, test)
        return [part and sorted(n for batch in part.scan(64) for n in batch["id"].tolist()) for part in parts]


@pytest.mark.parametrize(
    ("files", "flags", "expected"),
    [
        (["train", "validation", "test"], {}, [[0], [1], [2]]),
        (["train", "val"], {}, [[0], None, [1]]),
        (["train", "val", "../other"], {"eval_data": "other"}, [[0], [1], [2]]),
        (["train", "val", "test"], {"eval_data": "table/val"}, [[0], None, [1]]),
        (["a", "b", "test"], {"validation_data": "table/b"}, [[0], [1], [2]]),
        (["train", "val"], {"validation_data": "table"}, [[0], [1], None]),
        (["d=1/a", "d=2/a", "d=3/a"], {"validation_where": "d=2", "test_where": "d>2"}, [[0], [1], [2]]),
        (["d=1/a", "d=2/a", "d=3/a"], {"where": "d=1", "validation_where": "d=3"}, [[0], [2], None]),
        (["d=1/train", "d=1/test", "d=2/train", "d=2/test"], {"validation_where": "d=2"}, [[0], [2, 3], [1]]),
        (["d=1/train", "d=1/test", "d=2/a"], {"test_where": "d=2"}, [[0], None, [2]]),
    ],
)
def test_no_file_is_in_two_parts(tmp_path, monkeypatch, files, flags, expected):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(files):
        write_table((tmp_path / "table" / name).resolve(), id=[number])
    assert ids_by_part(tmp_path, **flags) == expected


@pytest.mark.parametrize(
    ("flags", "error", "cause"),
    [
        ({"validation_where": "d>0"}, DataError, "none is left"),
        ({"validation_where": "d=9"}, DataError, "--validation_where 'd=9' matches no data"),
        ({"validation_where": "d=2", "test_where": "d=2"}, DataError, "both for validation and for testing"),
        ({"test_where": "day=2"}, UsageError, "--test_where names day"),
        ({"validation_fraction": 0.2}, UsageError, "go together"),
        ({"validation_fraction": 20, "split_by": "id"}, UsageError, "between 0 and 1"),
        ({"validation_fraction": 0.2, "split_by": "ID"}, UsageError, "Did you mean 'id'"),
        ({"validation_where": "d=2", "validation_data": "x"}, UsageError, "only one of"),
    ],
)
def test_what_cannot_be_held_out_is_refused(tmp_path, flags, error, cause):
    for day in (1, 2):
        write_table(tmp_path / f"table/d={day}/a", id=[day])
    with pytest.raises(error, match=cause):
        ids_by_part(tmp_path, **flags)


def test_a_key_keeps_its_side_in_another_table_type_and_fraction(tmp_path):
    ids = np.arange(6000)
    write_table(tmp_path / "table/a", id=ids, user=ids % 2000)
    write_table(tmp_path / "later/a", id=ids[::-1], user=(ids[::-1] % 2000).astype(str))
    split = {"validation_fraction": 0.2, "split_by": "user", "columns": "id"}

    train, held, _ = ids_by_part(tmp_path, **split)

    assert sorted(train + held) == ids.tolist() and 0.17 < len(held) / len(ids) < 0.23
    assert {n % 2000 for n in train}.isdisjoint(n % 2000 for n in held)
    assert ids_by_part(tmp_path, data_dir=tmp_path / "later", **split)[1] == held
    assert set(held) < set(ids_by_part(tmp_path, **split | {"validation_fraction": 0.3})[1])


def test_the_hash_is_a_stored_format():
    assert position_of(np.array([7, -1, 2**62])).round(6).tolist() == [0.431095, 0.999075, 0.673707]
    assert position_of(np.array([7.0])) == position_of(np.array([b"7"], object)) == position_of(np.array([7]))
