"""A table's schema, as Arrow's with some metadata, and how its columns are found in a file.

| On | Key | Says |
|---|---|---|
| a field | `PARQUET:field_id` | the id to find it by |
| | `stored` | its name in files, if that is another |
| | `dropped` | that it is there only for equality deletes |
| | `length` | the most characters that Hive reads of it |
| the schema | `names`, `defaults` | JSON by id: Iceberg's names for files with no ids, and values for absent columns |
| | `hive` | the columns that files hold, in order, since ORC files may call them `_col0` and so on |
"""

import base64
import collections
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from yarn_bootstrap.errors import DataError

ID = b"PARQUET:field_id"
UUID = pa.uuid()  # which Spark reads as text
_TYPES = {
    **dict.fromkeys(("byte", "tinyint"), pa.int8()),
    **dict.fromkeys(("short", "smallint"), pa.int16()),
    **dict.fromkeys(("integer", "int"), pa.int32()),
    **dict.fromkeys(("long", "bigint"), pa.int64()),
    **dict.fromkeys(("string", "char", "varchar"), pa.string()),
    **dict.fromkeys(("void", "null"), pa.null()),
    **{"float": pa.float32(), "double": pa.float64(), "boolean": pa.bool_(), "binary": pa.binary()},
    **{"date": pa.date32(), "timestamp": pa.timestamp("us", "UTC"), "timestamp_ntz": pa.timestamp("us")},
}


def dump(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@functools.lru_cache(64)
def load(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _note(field: pa.Field | pa.Schema, key: bytes) -> str | None:
    return found.decode() if (found := (field.metadata or {}).get(key)) is not None else None


def id_of(field: pa.Field) -> int | None:
    text = _note(field, ID) or _note(field, b"iceberg.id")
    return int(text) if text and text.isdecimal() else None


def is_dropped(field: pa.Field) -> bool:
    return bool(_note(field, b"dropped"))


def length_of(field: pa.Field) -> int | None:
    return int(length) if (length := _note(field, b"length")) else None


def shown(kind: pa.DataType) -> pa.DataType:
    return pa.string() if kind == UUID else kind


def named(schema: pa.Schema, name: str) -> pa.Field | None:
    """In any letter case."""
    alike = [field for field in schema if field.name.lower() == name.lower() and not is_dropped(field)]
    return next((field for field in alike if field.name == name), alike[0] if len(alike) == 1 else None)


def by_position(schema: pa.Schema, stored: pa.Schema) -> bool:
    return bool(_note(schema, b"hive")) and all(re.fullmatch(r"_col\d+", name) for name in stored.names)


def places(
    schema: pa.Schema, stored: Sequence[pa.Field], fields: Sequence[pa.Field], is_by_position: bool
) -> list[int | None]:
    """Where a file, or a struct in it, has each of the table's `fields`. Raises LookupError if that is not clear."""
    ids = {number: place for place, field in enumerate(stored) if (number := id_of(field)) is not None}
    if ids and all(id_of(field) is not None for field in fields):
        return [ids.get(id_of(field) or 0) for field in fields]
    if is_by_position:
        order = {name: place for place, name in enumerate(json.loads(_note(schema, b"hive") or "")[: len(stored)])}
        return [order.get(field.name) for field in fields]
    aliases, spellings = json.loads(_note(schema, b"names") or "{}"), collections.defaultdict(list)
    if not aliases and any(id_of(field) is not None for field in fields):
        raise LookupError("Its columns have no ids, and its table has no name mapping to find them by.")
    for place, field in enumerate(stored):
        spellings[field.name.lower()].append(place)
    found = []
    for field in fields:
        names = aliases.get(str(id_of(field)), []) if aliases else [_note(field, b"stored") or field.name]
        alike = [place for name in names for place in spellings[name.lower()]]
        if len(exact := [place for place in alike if stored[place].name in names] or alike) > 1:
            raise LookupError(f"Two of its columns may be the table's {field.name!r}.")
        found.append(next(iter(exact), None))
    return found


def scalar(text: str | None, field: pa.Field) -> pa.Scalar:
    """From the text that `calendars.as_text`, or a cast, makes of a value. Bytes are in Latin-1."""
    kind = shown(field.type)
    try:
        if text is not None and "binary" in str(kind):
            return pa.scalar(text.encode("latin-1"), kind)
        if text is not None and pa.types.is_timestamp(kind):
            plain = re.sub(r"(\.\d{6})000$", r"\1", text) if kind.unit != "ns" else text
            return pa.scalar(plain).cast(pa.timestamp(kind.unit)).cast(kind)
        if text is not None and pa.types.is_time(kind):
            return pa.scalar(f"1970-01-01 {text[:15]}").cast(pa.timestamp("us")).cast(kind)
        return pa.scalar(text, pa.string()).cast(kind)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(f"the table has {text!r} for its column {field.name!r}, which is no {kind}") from error


def absent(schema: pa.Schema, field: pa.Field, rows: int) -> pa.Array:
    """A column that was added after the file was written."""
    default = json.loads(_note(schema, b"defaults") or "{}").get(str(id_of(field)))
    return pa.nulls(rows, shown(field.type)) if default is None else pa.repeat(scalar(default, field), rows)


def from_spark(struct: dict[str, Any], mapping: str = "none") -> list[pa.Field]:
    """From Spark's JSON. `mapping` is Delta's column mapping: none, name or id."""
    fields = []
    for field in struct["fields"]:
        given = field.get("metadata", {})
        notes = {"stored": given["delta.columnMapping.physicalName"]} if mapping != "none" else {}
        notes |= {ID.decode(): str(given["delta.columnMapping.id"])} if mapping == "id" else {}
        fields.append(pa.field(field["name"], _spark_type(field["name"], field["type"], mapping), metadata=notes))
    return fields


def _spark_type(name: str, kind: Any, mapping: str) -> pa.DataType:
    match kind:
        case str():
            return from_hive(name, kind).type
        case {"type": "struct"}:
            return pa.struct(from_spark(kind, mapping))
        case {"type": "array"}:
            return pa.list_(_spark_type(name, kind["elementType"], mapping))
        case {"type": "map"}:
            return pa.map_(*(_spark_type(name, kind[key], mapping) for key in ("keyType", "valueType")))
        case {"type": "udt", "sqlType": stored}:
            return _spark_type(name, stored, "none")
    raise DataError(f"the column {name!r} has the type {kind}, which cannot be read")


def from_hive(name: str, text: str) -> pa.Field:
    """From a type like map<string,array<decimal(9,2)>>."""
    try:
        field = _hive_field(name, words := iter(re.findall(r"`[^`]*`|\w+(?:\s*\([\d\s,]*\))?|\S", text)))
    except (LookupError, ValueError, StopIteration):
        field = None
    if field is None or next(words, None):
        raise DataError(f"the column {name!r} has the type {text}, which cannot be read")
    return field


def _hive_field(name: str, words: Iterator[str]) -> pa.Field:
    word, _, given = next(words).lower().partition("(")
    word, sizes = word.strip(), [int(each) for each in re.findall(r"\d+", given)]
    if word == "decimal":
        return pa.field(name, pa.decimal128(*(sizes or [10])))
    if word not in ("array", "map", "struct"):
        return pa.field(name, _TYPES[word], metadata={"length": str(sizes[0])} if sizes else None)
    inner: list[pa.Field] = []
    while next(words) != ">":
        label = next(words).strip("`") if word == "struct" else "item"
        if word == "struct" and next(words) != ":":
            raise ValueError(label)
        inner.append(_hive_field(label, words))
    if word == "map":
        return pa.field(name, pa.map_(inner[0].with_name("key").with_nullable(False), inner[1].with_name("value")))
    return pa.field(name, pa.struct(inner) if word == "struct" else pa.list_(*inner))
