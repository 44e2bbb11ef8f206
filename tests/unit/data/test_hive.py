"""Hive tables as a container sees them: by what the client was told, with no metastore."""

import gzip
import json

import pytest

from support.metastore import TEXT
from support.warehouse import files_of, rows_in
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables import hive
from yarn_bootstrap.errors import DataError, UsageError

CSV = ("org.apache.hadoop.hive.serde2.OpenCSVSerde", TEXT[1])


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.delenv("HIVE_CONF_DIR", raising=False)

    def make(data, columns, settings=(), kind=TEXT):
        (folder := tmp_path / "t").mkdir(exist_ok=True)
        (folder / "000000_0").write_bytes(data)
        stored = {
            "cols": [{"name": n, "type": t} for n, t in columns.items()],
            "location": str(folder),
            "inputFormat": kind[1],
        }
        stored["serdeInfo"] = {"serializationLib": kind[0], "parameters": {}}
        described = {"sd": stored, "partitionKeys": [], "parameters": dict(settings), "tableType": "EXTERNAL_TABLE"}
        (tmp_path / hive.SHIPPED).write_text(json.dumps({"db.t": {"table": described}}))
        return files_of("hive://db.t")

    return make


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_large_text_gives_each_row_once(table, pack):
    files = table(pack(b"".join(b"%d\x01%05d\r\n" % (n, n) for n in range(30_000))), {"id": "int", "code": "string"})
    assert rows_in(files) == [{"id": n, "code": f"{n:05}"} for n in range(30_000)]
    assert (len(make_plan(files).splits) > 10) == (pack is bytes)


@pytest.mark.parametrize(
    ("data", "kind", "settings", "wanted"),
    [
        (b"1.005", "decimal(5, 2)", {}, 1.01),
        (b"1234", "decimal(5,2)", {}, None),
        (b"300", "tinyint", {}, None),
        (b"0x10", "int", {}, None),
        (b"9223372036854775807", "bigint", {}, 2**63 - 1),
        (b"0001-01-01 00:00:00.5", "timestamp", {}, "0001-01-01 00:00:00.500000000"),
        (b"abcdef", "varchar(3)", {}, "abc"),
        (b"aGk=", "binary", {}, "hi"),
        (b"a\\,b,c", "string", {"field.delim": ",", "escape.delim": "\\"}, "a,b"),
        (b"a\tb", "string", {"serialization.format": "9"}, "a"),
        (b"title\n\xe9", "string", {"skip.header.line.count": "1", "serialization.encoding": "ISO-8859-1"}, "é"),
        (b"1\x02\x02x", "array<int>", {"serialization.null.format": ""}, [1, None, None]),
    ],
)
def test_a_cell_is_read_as_hive_reads_it(table, data, kind, settings, wanted):
    assert rows_in(table(data, {"v": kind}, settings)) == [{"v": wanted}]


def test_nested_text_and_quoted_text(table):
    found = rows_in(
        table(b"k\x031\x02l\x032\x013\x02x\x03y", {"m": "map<string,int>", "s": "struct<n:int,`w`:array<string>>"})
    )
    assert found == [{"m.key": ["k", "l"], "m.value": [1, 2], "s.n": 3, "s.w": ["x", "y"]}]
    assert (
        rows_in(table(b'"a;""b""";\\N2', {"a": "string", "b": "string"}, {"separatorChar": ";"}, CSV))[0]["a"]
        == 'a;"b"'
    )


def test_what_cannot_be_read_is_named(table):
    for kind, settings, said in (
        (("org.apache.hive.hcatalog.data.JsonSerDe", TEXT[1]), {}, "stored by JsonSerDe"),
        (TEXT, {"skip.footer.line.count": "1"}, "skip.footer.line.count"),
        (TEXT, {"storage_handler": "HBaseStorageHandler"}, "a table of HBaseStorageHandler"),
        (TEXT, {"spark.sql.sources.provider": "hudi"}, "a Hudi table"),
    ):
        with pytest.raises(DataError, match=said):
            table(b"1", {"v": "int"}, settings, kind)
    with pytest.raises(DataError, match="'v' has the type uniontype<int,string>"):
        table(b"1", {"v": "uniontype<int,string>"})
    with pytest.raises(UsageError, match=r"needs hive-site.xml"):
        files_of("hive://db.other")
