"""--where, --columns and --require_success."""

import datetime
import operator
import random

import pyarrow.parquet
import pytest

from support.records import open_reader, read_all, write_ids, write_parquet
from yarn_bootstrap import storage
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.precheck import check_data
from yarn_bootstrap.errors import DataError, UsageError
from yarn_bootstrap.protocol.job_args import data_flags

DAYS = ["2025-12-31", "2026-01-01", "2026-01-02"]


@pytest.fixture
def table(tmp_path):
    for day in DAYS:
        for hour in (9, 10):
            write_ids(tmp_path / f"t/day={day}/hour={hour}/part-0", [hour])
    return str(tmp_path / "t")


def chosen(path, where=None, require_success=False):
    files = find_parts(path, None, Selection.parse(where, require_success)).train
    return [" ".join(value[-2:] for _, value in file.partition) for file in files]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("day=2026-01-01", ["01 10", "01 9"]),
        (" day == '2026-1-1'  AND hour<10 ", ["01 9"]),
        ("day>=20260101,hour>9", ["01 10", "02 10"]),
        (["day between 2025-12-31 and 2026-01-01", "hour=09"], ["31 9", "01 9"]),
        ('day in (2025-12-31, "2026-01-02") and hour!=9', ["31 10", "02 10"]),
        ("day>'2026-01-01 12:00' and hour<>10", ["02 9"]),
    ],
)
def test_conditions_compare_numbers_and_dates_as_such(table, where, expected):
    assert chosen(table, where) == expected
    assert chosen(f"{table}/day=*/*", where) == expected


def test_dates_and_numbers_agree_with_python():
    rng, tests = random.Random(0), {"=": operator.eq, "<": operator.lt, ">=": operator.ge, "!=": operator.ne}
    for _ in range(2000):
        sign = rng.choice(list(tests))
        days = [datetime.date(2025, 12, 20) + datetime.timedelta(rng.randrange(25)) for _ in "ab"]
        found, wanted = (rng.choice([f"{d}", f"{d:%Y%m%d}", f"{d.year}-{d.month}-{d.day}"]) for d in days)
        assert Selection.parse(f"d{sign}{wanted}").admits([("d", found)]) == tests[sign](*days)
        a, b = (rng.randrange(-12, 12) + rng.choice([0, 2**62]) for _ in "ab")
        assert Selection.parse(f"n {sign} {b}").admits([("n", f"{a:03}")]) == tests[sign](a, b)
    assert not Selection.parse("n!=1").admits([("n", None)])


def test_the_rest_of_the_table_is_not_listed(table, monkeypatch):
    listed, listdir = [], storage.listdir

    def watched(uri, recursive=False):
        listed.append((uri.removeprefix(table), recursive))
        return listdir(uri, recursive)

    monkeypatch.setattr(storage, "listdir", watched)
    assert chosen(table, "day=2026-01-02 and hour=9") == ["02 9"]
    assert listed == [("", False), ("/day=2026-01-02", False), ("/day=2026-01-02/hour=9", False)]


@pytest.mark.parametrize(
    ("below", "where", "kind", "cause"),
    [
        ("", "day=2026-01-03", DataError, "matches no data .* 3 partitions, from day=2025-12-31 to day=2026-01-02"),
        ("/day=2026-01-01", "day=2026-01-02", DataError, "matches no data"),
        ("/day=2026-01-01/hour=9/part-0", "hour=10", DataError, "matches no data"),
        ("", "dya=2026-01-01", UsageError, "names dya, which is no partition column .* only day, hour"),
        ("", "day>=2026-02-30", DataError, "cannot order the partition day=2025-12-31 against '2026-02-30'"),
        ("", "day=", UsageError, "cannot understand"),
        ("", "", UsageError, "cannot understand"),
        ("", "day=2026-01-01 or day=2026-01-02", UsageError, "cannot understand"),
        ("", "day=2026-01-01 and", UsageError, "cannot understand"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_an_error(table, below, where, kind, cause):
    with pytest.raises(kind, match=cause):
        chosen(table + below, where)


def test_a_table_with_a_log_is_still_refused(table):
    storage.write_bytes(f"{table}/_delta_log/0.json", b"{}")
    with pytest.raises(DataError, match="Delta Lake"):
        chosen(table, "hour=9")


def test_each_chosen_partition_needs_its_marker(table):
    for folder in ("", "/day=2025-12-31", "/day=2026-01-01/hour=9"):
        storage.write_bytes(f"{table}{folder}/_SUCCESS", b"")
    assert chosen(table, "day<2026-01-02 and hour=9", True) == ["31 9", "01 9"]
    assert chosen(f"{table}/day=2025-12-31/hour=10/part-0", None, True) == ["31 10"]
    with pytest.raises(DataError, match="day=2026-01-01/hour=10 has no _SUCCESS"):
        chosen(table, "day<2026-01-02", True)

    storage.write_bytes(f"{table}/day=2025-12-30/_temporary/0/part-0", b"half")
    with pytest.raises(DataError, match="day=2025-12-30 has no _SUCCESS"):
        chosen(table, "day<2026-01-01", True)


def test_the_launcher_reads_the_flags_as_the_job_will(table):
    args = [f"--data_dir={table}", "--where", "hour=9", "--require-success"]
    with pytest.raises(DataError, match="has no _SUCCESS"):
        check_data(*data_flags(args, on_cluster=False))
    assert len(check_data(*data_flags([*args, "--norequire_success"], on_cluster=False))) == 3
    assert len(check_data(*data_flags([args[0], "--where=a flag of the job's own"], on_cluster=False))) == 6


def test_data_with_no_partitions_needs_one_marker(tmp_path):
    write_ids(tmp_path / "d/train/part-0", [1])
    with pytest.raises(DataError, match="d/train has no _SUCCESS"):
        chosen(str(tmp_path / "d"), None, True)
    (tmp_path / "d/_SUCCESS").touch()
    assert chosen(str(tmp_path / "d"), None, True) == [""]


def test_other_columns_are_not_read(tmp_path):
    path = tmp_path / "k=7/part-0"
    write_parquet(path, {"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    declared = {"a": Feature("int64"), "b": Feature("int64", default=-1)}
    assert list(open_reader(tmp_path, columns=["k", "c"]).features) == ["c", "k"]

    chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(1)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    columns = read_all(open_reader(tmp_path, declared, columns=["a"]))
    assert {name: list(values) for name, values in columns.items()} == {"a": [1, 2], "b": [-1, -1]}
    with pytest.raises(DataError):
        read_all(open_reader(tmp_path, declared))
    with pytest.raises(UsageError, match="leaves out a, for which this job has no default"):
        open_reader(tmp_path, declared, columns=["b"])
    with pytest.raises(UsageError, match="names z, but this job has only: a, b"):
        open_reader(tmp_path, declared, columns=["a", "z"])
