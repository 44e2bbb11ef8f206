"""Avro's types as Arrow's, in the way that Spark reads them."""

from typing import Any

import pyarrow as pa

from yarn_bootstrap.data.blocks import Unreadable

_PLAIN = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_LOGICAL = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{("long", f"timestamp-{word}"): pa.timestamp(unit, "UTC") for word, unit in _UNITS.items()},
    **{("long", f"local-timestamp-{word}"): pa.timestamp(unit) for word, unit in _UNITS.items()},
}
_WIDER = {frozenset([pa.int32(), pa.int64()]): pa.int64(), frozenset([pa.float32(), pa.float64()]): pa.float64()}
# For a column that cannot be read. It is an error only if it is asked for.
UNREAD = pa.opaque(pa.null(), "a union of several types, or a record within itself", "Avro")


class _Unread(Exception):
    pass


def translate(schema: Any) -> tuple[Any, pa.Schema]:
    """The schema with no logical types but decimals, so that no value has to fit a `datetime`; and Arrow's."""
    if not isinstance(schema, dict) or schema.get("type") != "record":
        raise Unreadable("It is an Avro file of single values, and only one of records has columns.")
    named: dict[str, Any] = {}
    _collect(schema, named)
    fields = []
    for field in schema["fields"]:
        try:
            fields.append(_field(field, named, (schema["name"].rpartition(".")[2],)))
        except _Unread:
            fields.append(pa.field(field["name"], UNREAD))
    return _plain(schema), pa.schema(fields)


def _collect(schema: Any, named: dict[str, Any], space: str = "") -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("record", "enum", "fixed"):
            space = schema["name"].rpartition(".")[0] or schema.get("namespace", space)
            short = schema["name"].rpartition(".")[2]
            named[f"{space}.{short}"] = schema
            named[short] = schema if named.get(short, schema) is schema else None
        schema = [schema.get(key) for key in ("type", "fields", "items", "values")]
    for inner in schema if isinstance(schema, list) else ():
        _collect(inner, named, space)


def _plain(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {key: _plain(value) for key, value in schema.items() if key != "logicalType" or value == "decimal"}
    return list(map(_plain, schema)) if isinstance(schema, list) else schema


def _field(field: dict[str, Any], named: dict[str, Any], within: tuple[Any, ...]) -> pa.Field:
    metadata = {"PARQUET:field_id": str(field["field-id"])} if "field-id" in field else None
    return pa.field(field["name"], _type(field["type"], named, within), metadata=metadata)


def _type(schema: Any, named: dict[str, Any], within: tuple[Any, ...]) -> pa.DataType:
    if isinstance(schema, str):
        if schema not in _PLAIN and (schema.rpartition(".")[2] in within or not named[schema]):
            raise _Unread
        return _PLAIN[schema] if schema in _PLAIN else _type(named[schema], named, within)
    if isinstance(schema, list):
        kinds = frozenset(_type(each, named, within) for each in schema if each != "null") or {pa.null()}
        if len(kinds) > 1 and kinds not in _WIDER:
            raise _Unread
        return _WIDER[frozenset(kinds)] if len(kinds) > 1 else next(iter(kinds))
    match schema["type"], schema.get("logicalType"):
        case "bytes" | "fixed", "decimal":
            return (pa.decimal128 if schema["precision"] <= 38 else pa.decimal256)(
                schema["precision"], schema.get("scale", 0)
            )
        case str(base), str(logical) if (base, logical) in _LOGICAL:
            return _LOGICAL[base, logical]
        case "record", _:
            inside = (*within, schema["name"].rpartition(".")[2])
            return pa.struct([_field(field, named, inside) for field in schema["fields"]])
        case "array", logical:
            kind = _type(schema["items"], named, within)
            return pa.map_(kind[0].with_nullable(False), kind[1]) if logical == "map" else pa.list_(kind)
        case "map", _:
            return pa.map_(pa.string(), _type(schema["values"], named, within))
        case "enum", _:
            return pa.string()
        case "fixed", _:
            return pa.binary(schema["size"])
    return _type(schema["type"], named, within)


def batch_of(records: list[dict[str, Any]], kind: pa.StructType) -> pa.RecordBatch:
    columns = []
    for field in kind:
        try:
            if field.type == UNREAD:
                columns.append(pa.ExtensionArray.from_storage(UNREAD, pa.nulls(len(records))))
            else:
                columns.append(pa.array([record[field.name] for record in records], field.type))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise Unreadable(f"Column {field.name!r} cannot be read as {field.type} ({error!s:.200}).") from error
    return pa.record_batch(columns, pa.schema(kind))
