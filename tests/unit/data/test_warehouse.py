"""Delta and Iceberg tables that Spark wrote, and what can go wrong with them."""

import json
import os
import sys
import uuid

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pyroaring
import pytest

from support import warehouse
from support.warehouse import files_of, ids_in, rows_in
from yarn_bootstrap.data import splits
from yarn_bootstrap.data.files import sizes_of
from yarn_bootstrap.data.formats import deletes
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.data.tables.directory import HeldOut, find_parts
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.errors import DataError, UsageError

CASES = warehouse.spark_cases()
OLDER = {"delta": CASES["delta, version 1"], "iceberg": CASES["iceberg, an older snapshot"]}


@pytest.fixture
def root(tmp_path):
    return warehouse.unpack(tmp_path / "moved here")


@pytest.mark.parametrize("name", CASES)
def test_the_rows_are_sparks(root, name):
    warehouse.assert_like_spark(root, CASES[name])


def commit(table, *actions):
    number = len(list((table / "_delta_log").glob("*[0-9].json")))
    (table / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_where_opens_only_the_files_that_may_hold_its_rows(root):
    assert len(files_of(root / "delta", "id>=30")) < len(files_of(root / "delta")) - 2
    assert {file.table.constants for file in files_of(root / "delta", "code=7")} == {(("code", "007"),)}
    assert all("at_day=2026-03-03" in file.uri for file in files_of(root / "iceberg", "at>=2026-03-03"))
    for where, said in (
        ("colour=red", "colour, which is no column of"),
        ("day=soon", "cannot compare day, of type date"),
    ):
        with pytest.raises(UsageError, match=said):
            files_of(root / "iceberg", where)
    with pytest.raises(DataError, match="'id>999' matches no data in"):
        files_of(root / "delta", "id>999")


@pytest.mark.parametrize("name", OLDER)
def test_rows_that_a_condition_holds_out_are_not_trained_on(root, name):
    held_out = HeldOut(test_where=["day=2026-03-03"], validation_where=["id<10"])
    parts, every = find_parts(str(root / name), None, Selection.parse("id!=15"), held_out), ids_in(root / name)
    train, test, validation = (sorted(row["id"] for row in rows_in(files)) for files in vars(parts).values())
    assert test == [n for n in every if n % 3 == 2] and validation == [n for n in every if n % 3 != 2 and n < 10]
    assert train == [n for n in every if n % 3 != 2 and n >= 10 and n != 15]


def test_columns_are_read_by_projection_and_a_partition_keeps_its_type(root, monkeypatch):
    asked, read = [], pyarrow.parquet.ParquetFile.iter_batches
    reader = Reader(splits.make_plan(files_of(root / "delta")), columns=["term", "code"], defaults={"term": ""})
    monkeypatch.setattr(
        pyarrow.parquet.ParquetFile, "iter_batches", lambda *a, **k: (asked.append(a[3]), read(*a, **k))[1]
    )
    codes = {
        code
        for split in range(len(reader.plan.splits))
        for chunk in reader.read(split)
        for code in chunk.columns["code"]
    }
    assert codes == {b"000", b"007"} and {len(each) for each in asked} == {1}


@pytest.mark.parametrize("name", OLDER)
def test_a_pin_gives_the_same_plan_and_another_snapshot_is_another_input(root, name):
    pins, version = {}, OLDER[name]["flags"]["data_version"]
    first = files_of(root / name, data_version=version, pins=pins)
    assert splits.make_plan(files_of(root / name, pins=pins)).fingerprint == splits.make_plan(first).fingerprint
    assert sizes_of(first) != sizes_of(files_of(root / name))
    os.remove(first[0].uri)  # noqa: PTH107
    with pytest.raises(DataError, match=f"(?s)cannot read version {version} of .*is gone.*VACUUM"):
        files_of(root / name, pins=pins)
    with pytest.raises(DataError, match="cannot read version 99 of"):
        files_of(root / name, data_version=99)


def test_a_time_chooses_the_snapshot_before_it(root):
    for number, path in enumerate(sorted((root / "delta/_delta_log").glob("*[0-9].json"))):
        os.utime(path, (0, 86_400 * (number + 1)))
    assert files_of(root / "delta", data_as_of="1970-01-04T00:30+01:00")[0].table.snapshot.version == 1
    log = json.loads(max((root / "iceberg/metadata").glob("v*.json"), key=lambda p: (len(p.name), p.name)).read_text())
    second = log["snapshot-log"][1]
    moment = pa.scalar(second["timestamp-ms"] + 1, pa.timestamp("ms")).as_py().isoformat()
    assert files_of(root / "iceberg", data_as_of=moment)[0].table.snapshot.version == second["snapshot-id"]
    for table in OLDER:
        with pytest.raises(DataError, match=r"has no snapshot as of 1970-01-01. Its oldest is of"):
            files_of(root / table, data_as_of="1970-01-01")
    with pytest.raises(UsageError, match="cannot understand --data_as_of '03/04/2026'"):
        files_of(root / "delta", data_as_of="03/04/2026")
    with pytest.raises(UsageError, match="--data_version has no effect on"):
        files_of(root / "avro", data_version=0)


def test_a_log_that_was_cleaned_up_serves_from_its_checkpoint(root):
    wanted = ids_in(root / "delta")
    for path in (root / "delta/_delta_log").glob("0" * 19 + "[0-5].*"):
        path.unlink()
    assert ids_in(root / "delta") == wanted
    with pytest.raises(DataError, match=r"(?s)its log no longer has all of that.*--reset_data_position"):
        files_of(root / "delta", pins={str(root / "delta"): {"version": 4, "schema_id": None, "asked": None}})


def test_an_inline_deletion_vector_counts_rows_across_row_groups(root):
    table = root / "delta-plain"
    pyarrow.parquet.write_table(pa.table({"id": range(10, 50_010)}), table / "many.parquet", 3000)
    data = deletes._PORTABLE + pyroaring.BitMap64(range(0, 50_000, 7)).serialize()
    text = deletes.base64.b85encode(data, pad=True).decode().translate(str.maketrans(deletes._BASE_85, deletes._Z85))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(data), "cardinality": 7143}
    added = {"path": "many.parquet", "size": (table / "many.parquet").stat().st_size, "partitionValues": {"kind": "x"}}
    features = dict.fromkeys(("readerFeatures", "writerFeatures"), ("deletionVectors",))
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    commit(table, protocol, {"add": added | {"modificationTime": 0, "dataChange": True, "deletionVector": vector}})
    assert len(splits.make_plan(files_of(table)).splits) > 10
    assert ids_in(table, where="kind=x") == [10 + n for n in range(50_000) if n % 7]


@pytest.mark.parametrize("pattern", ["delta/deletion_vector_*", "iceberg/data/*deletes*", "iceberg/data/equal*"])
def test_deletes_that_cannot_be_read_are_never_skipped(root, pattern):
    for path in root.glob(pattern):
        path.write_bytes(path.read_bytes()[:9] + bytes(path.stat().st_size - 9))
    with pytest.raises(DataError, match=r"cannot read which rows of .* are deleted"):
        reader = Reader(splits.make_plan(files_of(root / pattern.partition("/")[0])), skip_bad=True)
        [list(reader.read(split)) for split in range(len(reader.plan.splits))]


def test_what_is_not_known_is_refused_by_name(root):
    features = dict.fromkeys(("readerFeatures", "writerFeatures"), ("timeMachine",))
    commit(root / "delta-plain", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match="timeMachine"):
        files_of(root / "delta-plain")
    newest = max((root / "iceberg_orc/metadata").glob("v*.json"), key=lambda path: (len(path.name), path.name))
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"format-version": 4}))
    with pytest.raises(DataError, match="needs format version 4 of Iceberg"):
        files_of(root / "iceberg_orc")
    for _ in range(2):
        (root / f"iceberg_avro/metadata/00077-{uuid.uuid4()}.metadata.json").write_text("{}")
    with pytest.raises(DataError, match="cannot tell which metadata file"):
        files_of(root / "iceberg_avro")
    for part in (root / "iceberg/data", next((root / "delta").glob("col-*")), root):
        with pytest.raises(DataError, match="Name each table's own folder"):
            files_of(part)


@pytest.mark.parametrize(("name", "module"), [("delta", "deltalake"), ("iceberg", "pyiceberg")])
def test_a_missing_extra_gives_the_line_that_installs_it(root, monkeypatch, name, module):
    monkeypatch.delitem(sys.modules, f"yarn_bootstrap.data.tables.{name}", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf'(?s)needs the package {module}.*pip install "\.\[{name}\]"'):
        files_of(root / name)


def write_avro(path, fields, records, **how):
    with path.open("wb") as file:
        schema = {"type": "record", "name": "row", "fields": [{"name": n, "type": t} for n, t in fields.items()]}
        fastavro.writer(file, schema, records, **how)
    return path


@pytest.mark.parametrize(("codec", "interval"), [("null", 100), ("snappy", 5000), ("null", 200_000)])
def test_avro_is_cut_at_its_markers_and_damage_costs_one_block(tmp_path, codec, interval):
    records = [{"id": n, "noise": os.urandom(10).hex()} for n in range(20_000)]
    path = write_avro(tmp_path / "a", {"id": "long", "noise": "string"}, records, codec=codec, sync_interval=interval)
    assert len(splits.make_plan(files_of(path)).splits) > 20 and rows_in(files_of(path)) == records

    whole = path.read_bytes()
    path.write_bytes(whole[:300_000] + b"\xff" * 30 + whole[300_030:-1])
    reader = Reader(splits.make_plan(files_of(path)), skip_bad=True)
    chunks = [chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)]
    assert 1 < 20_000 - sum(chunk.rows for chunk in chunks) <= 3 * interval / 23 + 3
    assert 2 <= sum(bool(chunk.skipped) for chunk in chunks) <= 3


def test_avros_types(tmp_path):
    fields = {
        "wide": ["int", "long", "null"],
        "kind": {"type": "enum", "name": "k", "symbols": ["A", "B"]},
        "same": ["null", "k"],
        "clock": {"type": "int", "logicalType": "time-millis"},
        "far": {"type": "long", "logicalType": "timestamp-millis"},
        "uuid": {"type": "string", "logicalType": "uuid"},
        "either": ["string", "long"],
        "tree": ["null", "row"],
    }
    row = {"wide": 2**40, "kind": "B", "same": "A", "clock": 1500, "far": 16 * 10**14, "uuid": str(uuid.uuid4())}
    path = write_avro(tmp_path / "a.avro", fields, [row | {"either": 1, "tree": None}])
    assert rows_in(files_of(path)) == [row | {"clock": "00:00:01.500000000", "far": "52671-12-25 12:26:40.000000000"}]
