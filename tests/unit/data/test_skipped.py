"""A stretch that is skipped counts as the records that it held."""

import random

import pytest

from support.records import open_reader, write_csv, write_orc, write_parquet, write_tfrecords
from yarn_bootstrap.data import skipped
from yarn_bootstrap.errors import DataError

ROWS = 20_000
TEXTS = [random.Random(n).randbytes(5 + n % 30).hex() for n in range(ROWS)]
COLUMNS = {"id": list(range(ROWS)), "text": TEXTS}
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
WRITERS = {
    "tfrecord": lambda path: write_tfrecords(path, RECORDS),
    "tfrecord.gz": lambda path: write_tfrecords(path, RECORDS, "gzip"),
    "tfrecord.snappy": lambda path: write_tfrecords(path, RECORDS, "snappy"),
    "csv.snappy": lambda path: write_csv(path, [["id", "text"], *enumerate(TEXTS)], "snappy"),
    "parquet": lambda path: write_parquet(path, COLUMNS, row_group_size=2000),
    "orc": lambda path: write_orc(path, COLUMNS, stripe_size=1 << 16, compression="zlib"),
}


def counts(folder):
    reader = open_reader(folder, skip_bad=True)
    chunks = [chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)]
    return sum(chunk.rows for chunk in chunks), sum(chunk.skipped for chunk in chunks)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_damaged_stretch(tmp_path, write):
    write(path := tmp_path / "part")
    data = bytearray(path.read_bytes())
    data[len(data) * 4 // 10 : len(data) * 7 // 10] = b"\xff" * (len(data) * 7 // 10 - len(data) * 4 // 10)
    path.write_bytes(data)
    read, left_out = counts(tmp_path)
    assert read < 0.75 * ROWS and left_out == pytest.approx(ROWS - read, rel=0.25)


@pytest.mark.parametrize("kind", ["parquet", "orc"])
def test_a_file_with_no_footer(tmp_path, kind):
    for name in "ab":
        WRITERS[kind](tmp_path / name)
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:-500])
    assert counts(tmp_path) == (ROWS, pytest.approx(ROWS, rel=0.01))


def test_a_large_share_earns_a_note_and_a_limit_makes_it_an_error():
    assert (
        skipped.judge("it", 1000, 9, None, "--most") is None and skipped.judge("it", 1000, 50, 0.05, "--most") is None
    )
    assert skipped.judge("it", 1000, 50, None, "--most").startswith("5.0% of it was skipped as bad, about 50 of 1,000")
    with pytest.raises(DataError, match="about 1 of 1,000 records, and --most is 0"):
        skipped.judge("it", 1000, 1, 0, "--most")
