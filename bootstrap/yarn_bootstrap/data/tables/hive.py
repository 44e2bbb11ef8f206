"""What a table named hive://DB.TABLE is made of: its columns, and each partition's folder and format."""

import json
import logging
import re
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

import pyarrow as pa

from yarn_bootstrap import storage
from yarn_bootstrap.data import conditions, table_schemas
from yarn_bootstrap.data.files import InTable, Snapshot
from yarn_bootstrap.data.tables import metastore
from yarn_bootstrap.data.tables.glob import NULL_PARTITION
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.errors import BootstrapError, DataError, UsageError
from yarn_bootstrap.storage import hadoop_conf

SHIPPED = "hive-tables.json"  # beside a container's site files: what the client was told, by table
NAME = re.compile(r"hive://(\w+\.\w+)", re.IGNORECASE)
_SEPARATORS = "\x01\x02\x03\x04\x05\x06\x07\x08\x0b\x0e\x0f\x10\x11\x12\x13\x14\x15\x16\x17\x18\x19\x1a\x1c\x1d"


class Elsewhere(NamedTuple):
    """A table whose own log says which files it has."""

    kind: str  # delta or iceberg
    path: str


def _refuse(table: str, what: str, advice: str = "Export it to Parquet first, with Spark or Hive.") -> NoReturn:
    raise DataError(f"cannot read {table}: it is {what}.\n  {advice}")


def _known(table: str, known: dict[str, Any]) -> dict[str, Any]:
    """`known` is filled on the way."""
    if not (match := NAME.fullmatch(table.rstrip("/"))):
        raise UsageError(f"{table} names no table. Write hive://DB.TABLE, as in hive://default.clicks")
    if (name := match[1].lower()) not in known:
        shipped = (folder := hadoop_conf.folder()) and folder / SHIPPED
        known |= json.loads(shipped.read_bytes()) | known if shipped and shipped.exists() else {}
    if name not in known:
        with metastore.connected(name) as store:
            described = store.table()
            is_divided = described["partitionKeys"] and "VIEW" not in (described["tableType"] or "")
            known[name] = {"name": name, "table": described, "partitions": {}}
            known[name]["names"] = store.partition_names() if is_divided else []
    return known[name]


def shipped(arguments: str, code: str, known: dict[str, Any]) -> dict[str, bytes]:
    """The file about each table that a job's arguments or its code name. Of those in `known`, no more is asked."""
    for text in (arguments, code):
        for match in (match for match in NAME.finditer(text) if match[1].lower() not in known):
            try:
                _describe(entry := _known(match[0], known), entry["names"])
            except BootstrapError as error:
                if text is arguments:
                    raise
                logging.warning("the job's code names %s, but: %s", match[0], error)  # perhaps only in a comment
    return {SHIPPED: json.dumps(known, sort_keys=True).encode()}


def _values(name: str) -> list[str]:
    return [unquote(part.partition("=")[2]) for part in name.split("/")]


def _describe(entry: dict[str, Any], names: list[str]) -> None:
    if lacking := {tuple(_values(name)): name for name in names if name not in entry["partitions"]}:
        with metastore.connected(entry["name"]) as store:
            for each in store.partitions(list(lacking.values())):
                entry["partitions"][lacking[tuple(each["values"])]] = each["sd"]
    if dropped := [name for name in names if name not in entry["partitions"]]:
        raise DataError(f"the partition {dropped[0]} of hive://{entry['name']} was dropped while it was listed")


def folders(table: str, selection: Selection) -> Elsewhere | list[tuple[str, InTable]]:
    entry = _known(table, selection.versions.hive)
    described = entry["table"]
    properties = described["parameters"] or {}
    _refuse_kinds(table, described, properties)
    provider, stored = properties.get("spark.sql.sources.provider", "").lower(), described["sd"]
    location = (stored["serdeInfo"]["parameters"] or {}).get("path") if provider else None
    location = storage.qualify(location or stored["location"], on_cluster=True)
    if properties.get("table_type", "").lower() == "iceberg" or "Iceberg" in properties.get("storage_handler", ""):
        return Elsewhere("iceberg", storage.qualify(properties.get("metadata_location", location), on_cluster=True))
    if provider == "delta" or "Delta" in properties.get("storage_handler", ""):
        return Elsewhere("delta", location)
    if (handler := properties.get("storage_handler") or provider) not in ("", "hive", "parquet", "orc", "avro"):
        _refuse(table, f"a table of {handler}", "If it is made of files, name its folder.")
    keys = [column["name"] for column in described["partitionKeys"] or ()]
    if provider and keys and properties.get("spark.sql.partitionProvider") != "catalog":
        _refuse(table, "a table whose partitions Spark does not keep in the metastore", "Name its folder.")
    schema = _schema(table, described, properties if provider else {})
    keys = [table_schemas.named(schema, key).name for key in keys]  # type: ignore[union-attr]
    schema = schema.with_metadata({"hive": json.dumps([name for name in schema.names if name not in keys])})
    snapshot, asked = (
        Snapshot(table, schema=table_schemas.dump(schema)),
        conditions.bound(selection.conditions, selection.flag, schema, table),
    )
    where = tuple(each for each in asked if each.column not in keys)
    if not keys:
        return [(location, InTable(snapshot, text_format=_text_format(table, stored, properties), where=where))]
    texts = [[None if value == NULL_PARTITION else value for value in _values(name)] for name in entry["names"]]
    columns = {
        each.column: _typed([row[keys.index(each.column)] for row in texts], schema.field(each.column))
        for each in asked
        if each not in where
    }
    keep = conditions.all_hold([each for each in asked if each not in where], columns, len(texts))
    chosen = {name: row for name, row, is_kept in zip(entry["names"], texts, keep, strict=True) if is_kept}
    _describe(entry, list(chosen))
    found = []
    for name, row in chosen.items():
        text_format = _text_format(table, own := entry["partitions"][name], properties)
        inside = InTable(snapshot, tuple(zip(keys, row, strict=True)), text_format=text_format, where=where)
        found.append((storage.qualify(own["location"], on_cluster=True), inside))
    return found


def _typed(texts: list[str | None], field: pa.Field) -> pa.Array:
    values = {text: table_schemas.scalar(text, field) for text in set(texts)}
    return pa.array([values[text] for text in texts], field.type)


def _refuse_kinds(table: str, described: dict[str, Any], properties: dict[str, str]) -> None:
    if "VIEW" in (described["tableType"] or ""):
        _refuse(table, "a view, which only Hive or Spark can work out", "Name the table behind it, or save it as one.")
    if properties.get("transactional", "").lower() == "true":
        _refuse(table, "a Hive ACID table, whose files include deleted and superseded rows")
    if re.search(
        "hudi|hoodie", f"{described['sd']['inputFormat']} {properties.get('spark.sql.sources.provider')}", re.I
    ):
        _refuse(table, "a Hudi table, whose files include deleted and superseded rows")


def _schema(table: str, described: dict[str, Any], of_spark: dict[str, str]) -> pa.Schema:
    """Spark keeps the schema of its own tables in their properties, and may leave a dummy in Hive's."""
    key = "spark.sql.sources.schema"
    parts = (of_spark[f"{key}.part.{number}"] for number in range(int(of_spark.get(f"{key}.numParts", 0))))
    try:
        if text := of_spark.get(key) or "".join(parts):
            return pa.schema(table_schemas.from_spark(json.loads(text)))
        if not described["sd"]["cols"]:
            _refuse(table, "a table whose columns are not in the metastore", "Name its folder.")
        columns = [*described["sd"]["cols"], *(described["partitionKeys"] or ())]
        return pa.schema([table_schemas.from_hive(column["name"], column["type"]) for column in columns])
    except (ValueError, LookupError) as error:
        raise DataError(f"cannot read the schema that Spark has stored for {table}: {error!r}") from error


def _text_format(table: str, stored: dict[str, Any], properties: dict[str, str]) -> str:
    """The settings for formats/hive_text.py, or "" for files that describe themselves."""
    serde, reader = stored["serdeInfo"]["serializationLib"] or "", stored["inputFormat"] or ""
    is_csv = serde.endswith("OpenCSVSerde")
    is_sparks = properties.get("spark.sql.sources.provider", "hive") != "hive"
    if (is_sparks or re.search(r"(Parquet(Hive)?SerDe|OrcSerde|AvroSerDe)$", serde)) and "Symlink" not in reader:
        return ""
    if not reader.endswith(".TextInputFormat") or not (is_csv or serde.endswith("LazySimpleSerDe")):
        _refuse(table, f"stored by {serde.rpartition('.')[2]} and {reader.rpartition('.')[2]}")
    given = properties | (stored["serdeInfo"]["parameters"] or {})
    for key in ("skip.footer.line.count", "timestamp.formats", "hive.lazysimple.extended_boolean_literal"):
        if given.get(key, "0").lower() not in ("0", "false"):
            _refuse(table, f"text with the property {key}")

    def byte(default: str, *keys: str) -> str:
        """Hive takes a number for a byte's value."""
        if not (text := next((given[key] for key in keys if given.get(key)), "")):
            return default
        is_number = not is_csv and re.fullmatch(r"-?\d{1,3}", text) and -128 <= int(text) < 128
        return chr((int(text) if is_number else ord(text[0])) % 256)

    fields = byte(",", "separatorChar") if is_csv else byte("\x01", "field.delim", "serialization.format")
    items = byte("\x02", "collection.delim", "colelction.delim")  # as Hive 2 spells it
    encoding = given.get("serialization.encoding", "UTF-8")
    return json.dumps(
        {
            "separators": fields + items + byte("\x03", "mapkey.delim") + _SEPARATORS[3:],
            "quote": byte('"', "quoteChar") if is_csv else "",
            "escape": byte("\\", "escapeChar") if is_csv else byte("\\" * ("escape.delim" in given), "escape.delim"),
            "null": None if is_csv else given.get("serialization.null.format", "\\N"),
            "header": int(given.get("skip.header.line.count", 0)),
            "encoding": "" if encoding.upper().replace("-", "") == "UTF8" else encoding,
            "takes_rest": given.get("serialization.last.column.takes.rest", "").lower() == "true",
            "escapes_lines": given.get("serialization.escape.crlf", "").lower() == "true",
        }
    )
