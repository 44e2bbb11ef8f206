"""A value arrives as Spark would read it, or the error names the column and the file."""

import datetime
import decimal
import random

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest
import tensorflow.compat.v1 as tf

from support.in_process import write_table
from support.warehouse import files_of, rows_in
from yarn_bootstrap.data.blocks import ReadOptions
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables.directory import find_files
from yarn_bootstrap.data.tools.convert import convert
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.predict.passthrough import PassThrough

D, EPOCH = decimal.Decimal, datetime.datetime(1970, 1, 1)
FAMILIES = {
    "number": [
        pa.int8(),
        pa.int32(),
        pa.int64(),
        pa.uint64(),
        pa.float64(),
        pa.decimal128(38, 0),
        pa.decimal128(12, 0),
    ],
    "fraction": [pa.float32(), pa.float64(), pa.decimal128(9, 2), pa.decimal128(38, 10)],
    "text": [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
    "time": [pa.timestamp("ms"), pa.timestamp("us"), pa.timestamp("us", "Asia/Tokyo"), pa.timestamp("ns")],
    "day": [pa.date32()],
    "flag": [pa.bool_()],
}
SHAPES = {  # each with the feature's name, its type from the leaf's, and its value from the leaves'
    "plain": ("", lambda kind: kind, lambda values: values[0]),
    "list": ("", pa.list_, list),
    "struct": (".in", lambda kind: pa.struct({"in": kind}), lambda values: {"in": values[0]}),
    "structs": (
        ".in",
        lambda kind: pa.list_(pa.struct({"in": kind})),
        lambda values: [{"in": each} for each in values],
    ),
    "map": (
        ".value",
        lambda kind: pa.map_(pa.string(), kind),
        lambda values: [(f"k{n}", v) for n, v in enumerate(values)],
    ),
}


def read(path, features=None, **how):
    reader, found = Reader(make_plan(files_of(path)), features, **how), {}
    for chunk in (chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)):
        for name, column in chunk.columns.items():
            found.setdefault(name, []).extend(
                each.tolist() if isinstance(each, np.ndarray | np.generic) else each for each in column
            )
    return found


def some_value(choose, family, kind):
    if family == "number":
        bits = 7 if kind == pa.int8() else 31 if kind in (pa.int32(), pa.float64(), pa.decimal128(12, 0)) else 63
        value = choose.choice([1, 2**bits - 1, -(2**bits), choose.randrange(2**bits)])
        return abs(value) * 2 - 1 if kind == pa.uint64() and value else D(value) if pa.types.is_decimal(kind) else value
    if family == "fraction":
        return (D if pa.types.is_decimal(kind) else float)(choose.randrange(-4000, 4000) / 4)
    if family in ("time", "day"):
        years = [1970, 2026] if getattr(kind, "unit", "") == "ns" else [1, 1500, 1677, 2026, 2263, 9999]
        moment = datetime.datetime(choose.choice(years), 12, 30, 23, 59, 58, 125_000)
        return moment.date() if family == "day" else moment.replace(tzinfo=datetime.UTC if kind.tz else None)
    return choose.random() < 0.5 if family == "flag" else choose.choice(["", "007", "é", "null"])


def agrees(found, value):
    if isinstance(value, datetime.datetime):
        return found == f"{value.replace(tzinfo=None).isoformat(' ')}000".encode()
    if isinstance(value, datetime.date | str):
        return found == str(value).encode()
    return D(found.decode() if isinstance(found, bytes) else found) == D(value)


@pytest.mark.parametrize(
    "first", [*range(0, 250, 50), *(pytest.param(n, marks=pytest.mark.slow) for n in range(250, 5000, 50))]
)
def test_tables_of_random_types_that_drift_from_file_to_file(tmp_path, first):
    outcomes = [read_a_random_table(tmp_path / str(seed), random.Random(seed)) for seed in range(first, first + 50)]
    assert sum(outcomes) >= 25  # so that refusing everything would not pass


def read_a_random_table(folder, choose):
    folder.mkdir()
    family, shape = choose.choice([*FAMILIES, "number", "time"]), choose.choice(list(SHAPES))
    (suffix, nest_type, nest_values), is_listed, wanted = SHAPES[shape], shape not in ("plain", "struct"), []
    has_nulls = choose.random() < 0.3
    for number in range(choose.randint(1, 5)):
        kind = choose.choice(FAMILIES[family])
        rows = [
            [some_value(choose, family, kind) for _ in range(choose.randint(1, 3) if is_listed else 1)]
            for _ in range(4)
        ]
        rows[-1][-1] = None if has_nulls else rows[-1][-1]
        wanted += rows
        plain = kind.value_type if pa.types.is_dictionary(kind) else kind
        column = pa.array(list(map(nest_values, rows)), nest_type(plain))
        column = column.cast(kind) if shape == "plain" else column
        table, path = pa.table({choose.choice(["Value", "value"]): column, "id": range(4)}), folder / f"part-{number}"
        if choose.random() < 0.3 and kind == plain != pa.uint64() and not getattr(kind, "tz", None):
            pyarrow.orc.write_table(table, path)
        else:
            as_spark = choose.random() < 0.5
            pyarrow.parquet.write_table(
                table, path, 3, use_deprecated_int96_timestamps=as_spark, store_schema=not as_spark
            )
    try:
        inferred = Reader(make_plan(files_of(folder)))
        name, feature = next(
            pair for pair in (inferred.features | inferred.unnamed).items() if pair[0].lower() == f"value{suffix}"
        )
        default = b"?" if feature.dtype == object else 1
        features = {name: Feature(feature.dtype, [None] * is_listed, default if has_nulls else None)}
        found = read(folder, features, is_inferred=True)[name]
    except DataError as error:
        assert f"'value{suffix}'" in str(error).lower() and f"{folder}/part-" in str(error), (folder, error)
        return False
    for got, values in zip(found, wanted, strict=True):
        for each, value in zip(got if is_listed else [got], values, strict=True):
            assert each == default if value is None else agrees(each, value), (folder, each, value)
    return True


def test_a_decimal_is_read_exactly_as_the_type_that_is_declared(tmp_path):
    long = 2**62 + 1
    columns = {
        "a": pa.array([D(long), D(3)], pa.decimal128(38, 0)),
        "b": pa.array([D(long), D("2.5")], pa.decimal128(38, 10)),
    }
    path = write_table(tmp_path / "t", **columns)
    assert read(path, {"a": Feature("int64"), "b": Feature("float32")}) == {"a": [long, 3], "b": [2.0**62, 2.5]}
    assert read(path, {"b": Feature("int64")}, skip_bad=True) == {"b": [long]}
    with pytest.raises(DataError, match=r"'b' holds 2\.5000000000, which does not fit its type int64"):
        read(path, {"b": Feature("int64")})


@pytest.mark.parametrize("kind", ["csv", "tfrecord", "avro", "folder"])
def test_letter_case_does_not_count_in_any_format(tmp_path, kind):
    for number, name in enumerate(["userAge", "userage", "USERAGE"]):
        path = tmp_path / f"part-{number}"
        if kind == "csv":
            path.write_text(f"id,{name}\n{number},{30 + number}\n")
        elif kind == "folder":
            write_table(tmp_path / f"n={number}/{name}={30 + number}/part", id=[number])
        elif kind == "avro":
            with path.open("wb") as file:
                fastavro.writer(
                    file,
                    {"type": "record", "name": "r", "fields": [{"name": name, "type": "int"}]},
                    [{name: 30 + number}],
                )
        else:
            with tf.io.TFRecordWriter(str(path)) as writer:
                (example := tf.train.Example()).features.feature[name].int64_list.value.append(30 + number)
                writer.write(example.SerializeToString())
    assert read(tmp_path, {"userAge": Feature("int64", default=-1)}) == {"userAge": [30, 31, 32]}
    assert [values for name, values in read(tmp_path).items() if name.lower() == "userage"] == [[30, 31, 32]]


def test_what_could_mean_two_things_or_nothing_is_named(tmp_path):
    path = write_table(tmp_path / "t", Age=[1], AGE=[2], who=[{"age": 3}], tags=[[1]])
    assert read(path, {"AGE": Feature("int64"), "WHO.Age": Feature("int64")}) == {"AGE": [2], "WHO.Age": [3]}
    for name, said in (
        ("age", "called 'Age' and 'AGE'"),
        ("who", "has the type struct"),
        ("tags.x", "no field 'tags.x'"),
    ):
        with pytest.raises(DataError, match=said):
            read(path, {name: Feature("int64", [None], -1)})


def test_a_job_gets_what_is_in_maps_and_lists_of_structs_by_naming_it(tmp_path, caplog):
    extra = pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int64()))
    path = write_table(tmp_path / "t", y=[0, 1], seen=[[{"item": 7}], [{"item": None}, {"item": 9}]], extra=extra)
    assert list(read(path)) == ["y"] and "seen.item, extra.key, extra.value is left out" in caplog.text
    assert read(path, defaults={"seen.item": -1})["seen.item"] == [[7], [-1, 9]]
    assert read(path, {"extra.b": Feature("int64", default=0)}) == {"extra.b": [0, 2]}


def test_a_null_within_a_list_of_hive_text_takes_the_default(tmp_path):
    (tmp_path / "t").write_text("1\x012\x02\\N\x024\n2\x015\n")
    assert read(tmp_path, {"_c1": Feature("int64", [None], -1)}) == {"_c1": [[2, -1, 4], [5]]}


def test_wide_sparse_vectors_come_a_few_at_a_time(tmp_path):
    kind = pa.struct(
        {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    )
    vectors = pa.array([{"type": 0, "size": 2**18, "indices": [row], "values": [1.0]} for row in range(200)], kind)
    reader = Reader(make_plan(files_of(write_table(tmp_path / "t", 200, v=vectors))))
    assert [chunk.columns["v"].argmax(1).tolist() for chunk in reader.read(0)] == [[row] for row in range(200)]


def test_an_old_time_in_javas_calendar_of_another_zone_is_refused(tmp_path):
    notes = {"org.apache.spark.legacyDateTime": "", "org.apache.spark.timeZone": "Europe/Paris"}
    table = pa.table({"at": [datetime.datetime(1800, 1, 1)], "y": [1]}, metadata=notes)
    pyarrow.parquet.write_table(table, tmp_path / "t")
    assert read(tmp_path, {"y": Feature("int64")}) == read(tmp_path, columns=["y"]) == {"y": [1]}
    with pytest.raises(DataError, match="'at' has a time before 1900"):
        read(tmp_path)


def kept(path, *names):
    sample = Reader(make_plan(files_of(path)))
    passing = PassThrough(names, sample, {}, ReadOptions())
    blocks = (
        (file, block) for file in sample.plan.files for block in Scanner(ReadOptions(), passing.wanted).scan(file)
    )
    columns = [passing.read(file, block, block.decode()) for file, block in blocks]
    return {name: [value for each in columns for value in each[at].to_pylist()] for at, name in enumerate(names)}


def converted(path, dest):
    how = {"shard_bytes": 1e6, "gzip": False, "skip_bad": False, "overwrite": False, "progress": lambda *_: None}
    convert(find_files(str(path)), str(dest), options=ReadOptions(), **how)
    return rows_in(files_of(dest))


def test_kept_and_converted_columns_follow_the_same_rule(tmp_path):
    end, seen = datetime.datetime(9999, 12, 31), [[{"item": 7}]]
    pyarrow.parquet.write_table(
        pa.table({"Id": [1], "end": [end], "seen": seen}), tmp_path / "a", use_deprecated_int96_timestamps=True
    )
    pyarrow.orc.write_table(pa.table({"id": [2**62 + 1], "END": [end], "seen": seen}), tmp_path / "b")
    both = f"{tmp_path}/[ab]"
    assert kept(both, "id", "end", "seen.item") == {"id": [1, 2**62 + 1], "end": [end] * 2, "seen.item": [[7]] * 2}
    rows = [{name.lower(): value for name, value in row.items()} for row in converted(both, tmp_path / "out")]
    assert rows == [{"id": n, "end": "9999-12-31 00:00:00.000000000", "seen.item": 7} for n in (1, 2**62 + 1)]

    write_table(tmp_path / "c", id=[0.5])
    with pytest.raises(DataError, match=f"cannot keep id of {tmp_path}/b"):
        kept(f"{tmp_path}/[bc]", "id")
    with pytest.raises(DataError, match=f"(?s){tmp_path}/b.*'id' holds 4611686018427387905"):
        converted(f"{tmp_path}/[bc]", tmp_path / "other")
