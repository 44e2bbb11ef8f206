"""The `data` commands, as processes."""

import subprocess
import sys

import pytest

from support.records import (
    write_ids,
)


def test_the_commands_do_not_import_tensorflow(tmp_path):
    script = """if True:
        import sys
        from yarn_bootstrap.cli.main import main
        codes = [main(["data", *command.split()]) for command in ("mnist a", "convert a b", "check b")]
        print(codes, "tensorflow" in sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout.endswith("no problems\n[0, 0, 0] False\n"), result.stderr


DAYS = ["2025-12-31", "2026-01-01", "2026-01-02"]


@pytest.fixture
def table(tmp_path):
    for day in DAYS:
        for hour in (9, 10):
            write_ids(tmp_path / f"t/day={day}/hour={hour}/part-0", [hour])
    return str(tmp_path / "t")


def test_the_data_commands_take_a_filter(user, table):
    assert user("data", "check", table, "--where", "day>2025-12-31", "--where=hour=9").json["records"] == 2
    assert "has no _SUCCESS" in user("data", "convert", table, "out", "--require-success").failed()
