"""Files that change after they were listed."""

import os

import pytest

from support.records import open_reader, write_csv, write_ids, write_orc, write_parquet
from yarn_bootstrap.data import changes
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.data.splits import Plan
from yarn_bootstrap.errors import DataError

OLD = range(100_000, 112_000)
WRITERS = {
    "csv": lambda path, ids: write_csv(path, [["id"], *([n] for n in ids)]),
    "tfrecord": write_ids,
    "gzip": lambda path, ids: write_ids(path, ids, "gzip"),
    "parquet": lambda path, ids: write_parquet(path, {"id": list(ids)}, row_group_size=1000),
    "orc": lambda path, ids: write_orc(path, {"id": list(ids)}),
}
each_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(params=["all of it", "stretches"])
def path(request, tmp_path, monkeypatch):
    """A file of which the checksum covers so much."""
    if request.param == "stretches":
        monkeypatch.setattr(changes, "TOTAL_BYTES", 0)
    return tmp_path / "part"


def reader_of(path, **how):
    """With its plan as a worker gets it."""
    os.utime(path, (1, 1))
    return Reader(Plan.from_bytes(open_reader(path).plan.to_bytes()), **how)


def ids_of(reader):
    return [n for split in range(len(reader.plan.splits)) for c in reader.read(split) for n in c.columns["id"]]


@each_format
@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("new", [range(10**7, 10**7 + 20_000), [*OLD[:5000], 100_000, *OLD[5001:]], OLD[:99]], ids=len)
def test_a_rewritten_file_is_an_error_that_names_it(path, write, skip_bad, new):
    write(path, OLD)
    reader = reader_of(path, skip_bad=skip_bad)
    write(path, new)
    with pytest.raises(
        DataError, match=rf"cannot read {path}\n  It (changed|became shorter) after the files were listed"
    ):
        ids_of(reader)


@each_format
def test_appended_bytes_are_not_read(path, write):
    write(path, OLD)
    reader = reader_of(path)
    with path.open("ab") as file:
        file.write(b"7\n8")
    assert ids_of(reader) == list(OLD)


@each_format
def test_a_file_that_is_written_again_as_it_was_still_reads(tmp_path, write):
    write(tmp_path / "part", OLD)
    reader = reader_of(tmp_path / "part")
    (tmp_path / "part").write_bytes((tmp_path / "part").read_bytes())
    assert ids_of(reader) == list(OLD)


def test_a_file_that_is_written_over_in_the_middle_of_a_split_is_noticed(tmp_path):
    write_ids(path := tmp_path / "part", range(3000), "gzip", padding=0)
    path.write_bytes(path.read_bytes() * 100)
    chunks = reader_of(path, skip_bad=True).read(0)
    next(chunks)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    with pytest.raises(DataError, match="It changed"):
        list(chunks)


def test_an_old_file_among_many_is_checked_by_its_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "NEWEST_FILES", 1)
    for name in "ab":
        write_ids(tmp_path / name, [1])
    os.utime(tmp_path / "a", (1, 1))
    reader = open_reader(tmp_path)
    write_ids(tmp_path / "a", [2, 3])
    with pytest.raises(DataError, match=f"{tmp_path}/a\n  It changed"):
        ids_of(reader)
