"""Reads tables into plain rows, to compare them with Spark's or with a test's own."""

import json
import tarfile

from support.stored import FIXTURES
from yarn_bootstrap.data.blocks import MISSING, Damage, ReadOptions
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.splits import Plan, make_plan
from yarn_bootstrap.data.tables.directory import find_files
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Versions

ARCHIVE = FIXTURES / "spark-tables.tar.xz"


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def spark_cases():
    with tarfile.open(ARCHIVE) as archive:
        return json.load(archive.extractfile("./rows.json"))


def files_of(path, where=None, data_version=None, data_as_of=None, **known):
    return list(find_files(str(path), Selection.parse(where, versions=Versions(data_version, data_as_of, **known))))


def rows_in(files):
    """By way of a plan that has travelled. Text is decoded, and a null is None."""
    plan, rows = Plan.from_bytes(make_plan(files).to_bytes()), []
    for block in (each for split in plan.splits for each in Scanner(ReadOptions()).scan(plan.files[split.file], split)):
        assert not isinstance(block, Damage), block
        decoded = block.decode()
        assert not decoded.bad, decoded.bad
        columns = {name: _values(cells) for name, cells in decoded.cells.items()}
        rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return rows


def _values(cells):
    values = [each.decode() if isinstance(each, bytes) else each for each in cells.values.tolist()]
    values = (
        values if cells.nulls is None else [None if no else each for each, no in zip(values, cells.nulls, strict=True)]
    )
    spans = zip(cells.bounds().tolist(), cells.counts.tolist(), strict=False)
    return [None if n == MISSING else values[at : at + n] if cells.shape else values[at] for at, n in spans]


def ids_in(path, **flags):
    return sorted(row["id"] for row in rows_in(files_of(path, **flags)))


def _flat(row):
    found = {}
    for name, value in row.items():
        if name == "extra":
            found |= {"extra.key": list(value), "extra.value": list(value.values())}
        elif name == "seen":
            found |= {f"seen.{field}": [each[field] for each in value] for field in value[0]}
        else:
            found |= {f"{name}.{field}": each for field, each in value.items()} if name == "who" else {name: value}
    return found


def assert_like_spark(root, case):
    found = sorted(rows_in(files_of(f"{root}/{case['path']}", **case["flags"])), key=lambda row: row["id"])
    wanted = sorted(map(_flat, case["rows"]), key=lambda row: row["id"])
    assert wanted and found == wanted
