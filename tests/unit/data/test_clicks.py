"""`data clicks`."""

import pyarrow.parquet as pq

from yarn_bootstrap.cli.main import main


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name != "state")


def test_synthetic_days_are_seeded_and_never_replaced(tmp_path, capsys):
    def write(name, *flags):
        return main(["data", "clicks", str(tmp_path / name), "--rows", "5000", *flags])

    assert write("a", "--day", "2026-01-01", "--day", "2026-01-02") == write("b", "--day", "2026-01-02") == 0
    assert write("c", "--day", "2026-01-02", "--seed", "1") == 0
    a, b, c = (pq.read_table(tmp_path / name / "day=2026-01-02") for name in "abc")
    assert a.equals(b)
    assert not a.equals(c)
    assert len(set(pq.read_table(tmp_path / "a")["impression_id"].to_pylist())) == 10_000
    names = sorted(path.name for path in (tmp_path / "a/day=2026-01-01").iterdir())
    assert names == ["_SUCCESS", "test.parquet", "train.parquet"]
    assert write("b", "--day", "2026-01-03", "--day", "2026-01-02") == 1
    assert "day=2026-01-02: it already exists" in capsys.readouterr().err
    assert visible(tmp_path / "b") == ["day=2026-01-02"]
