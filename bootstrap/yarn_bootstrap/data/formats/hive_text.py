"""Reads the text of a Hive table, with the delimiters and the types that its metastore gives. Nothing is inferred.

As in Hive and Spark, a value that is not of its column's type is null.
"""

import base64
import csv
import decimal
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from yarn_bootstrap.data import table_schemas
from yarn_bootstrap.data.blocks import (
    MAX_RECORD_BYTES,
    Block,
    Damage,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
    block_bytes,
)
from yarn_bootstrap.data.files import Split, even_splits
from yarn_bootstrap.data.formats import nested, text
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.data.formats.view import View

_WHOLE = re.compile(rb"([+-]?\d+)(\.\d*)?")
_NUMBER = re.compile(rb"\s*([+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,4})?|NaN|Infinity))[dDfF]?\s*")
_MOMENT = re.compile(rb"\s*(\d{4})-(\d\d?)-(\d\d?)(?:[ T](\d\d?):(\d\d?):(\d\d?)(?:\.(\d{1,9}))?)?\s*")
_BASE_64 = re.compile(rb"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    return even_splits(source.size, source.size // target)


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return functools.partial(_blocks, wanted=wanted)


def _runs(source: Source, start: int, end: int, size: int) -> Iterator[tuple[int, list[bytes]]]:
    """Some whole lines at a time, with the offset of the first."""
    data = b""
    for piece in source.pieces(start, end):
        data += piece
        if len(data) >= size and (stop := data.rfind(b"\n") + 1):
            yield start, data[:stop].splitlines()
            start, data = start + stop, data[stop:]
        if len(data) > MAX_RECORD_BYTES:
            raise Unreadable(f"A line is longer than {MAX_RECORD_BYTES:,} bytes.")
    if data:
        yield start, data.splitlines()


def _blocks(source: Source, split: Split, wanted: Wanted) -> Iterator[Block | Damage]:
    assert source.file.table
    layout, constants = _Layout(json.loads(source.file.table.text_format)), dict(source.file.table.constants)
    stored = [field for field in table_schemas.load(source.file.table.snapshot.schema) if field.name not in constants]
    view, start, end = View(source, pa.schema(stored), wanted), split.start, split.end
    if layout.header or source.codec:
        start, end = (0, 0) if start else (0, source.size)
    else:
        start, end = text.line_start(source, start), text.line_start(source, end)
    chosen = {place: field for place, field in enumerate(stored) if field.name in view.columns}
    note, before, header = f" or so, counting records from byte {start:,}" if start else " or so", 0, layout.header
    place = Place(1, start, note=source.note + note)
    try:
        for offset, lines in _runs(source, start, end, block_bytes(len(stored)) // 4) if end else ():
            lines, header = lines[header:], max(0, header - len(lines))
            place = Place(before + 1, offset, note=place.note)
            rows = [layout.cells(line, len(stored)) for line in lines]
            columns = [
                layout.column([row[at] if at < len(row) else None for row in rows], f) for at, f in chosen.items()
            ]
            yield from view.blocks(pa.record_batch(columns, [field.name for field in chosen.values()]), place, before)
            before += len(rows)
    except Unreadable as error:
        yield Damage(place, source.blame(error), estimate=source.records_after(before, place.offset, str(error)))


class _Layout:
    """tables/hive.py makes the settings."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.header, self._encoding, self._quote = settings["header"], settings["encoding"], settings["quote"]
        self._separators = [each.encode("latin-1") for each in settings["separators"]]
        self._null = settings["null"] is not None and settings["null"].encode()
        self._escape, self._takes_rest = settings["escape"].encode("latin-1"), settings["takes_rest"]
        self._escaped = {b"n": b"\n", b"r": b"\r"} if settings["escapes_lines"] else {}

    def cells(self, line: bytes, count: int) -> list[bytes]:
        try:
            line = line.decode(self._encoding).encode() if self._encoding else line
            if not self._quote:
                return self._split(line, 0, count - 1 if self._takes_rest else -1)
            how = {"delimiter": self._separators[0].decode("latin-1"), "quotechar": self._quote, "strict": True}
            escape = self._escape.decode("latin-1")
            rows = csv.reader([line.decode()], escapechar=None if escape == self._quote else escape, **how)
            return [cell.encode() for cell in next(rows)]
        except (UnicodeError, csv.Error) as error:
            raise Unreadable(f"The line {line[:60]!r} is not in its table's format ({error}).") from error

    def _split(self, data: bytes, level: int, most: int = -1) -> list[bytes]:
        separator = self._separators[level]
        if not self._escape or self._escape not in data:
            return data.split(separator, most)
        marks = re.finditer(re.escape(self._escape) + b".|(" + re.escape(separator) + b")", data, re.S)
        cuts = [mark.start() for mark in marks if mark[1]][: None if most < 0 else most]
        return [data[start + 1 : stop] for start, stop in zip([-1, *cuts], [*cuts, len(data)], strict=True)]

    def column(self, cells: list[bytes | None], field: pa.Field) -> pa.Array:
        """Each distinct cell is looked at once."""
        encoded = pa.array(cells, pa.large_binary()).dictionary_encode()
        values = [self._value(cell, field, 1) for cell in encoded.dictionary.to_pylist()]
        return pa.array(values, field.type).take(encoded.indices)

    def _value(self, cell: bytes | None, field: pa.Field, level: int) -> Any:
        if cell is None or cell == self._null:
            return None
        if not (inner := nested.fields_of(kind := field.type)):
            return self._text(cell, field) if pa.types.is_string(kind) else _parsed(cell, kind)
        parts: list[Any] = self._split(cell, level) if cell or pa.types.is_struct(kind) else []
        if pa.types.is_struct(kind):
            return {f.name: self._value(part, f, level + 1) for f, part in zip(inner, parts, strict=False)}
        if not pa.types.is_map(kind):
            return [self._value(part, inner[0], level + 1) for part in parts]
        entries: dict[Any, Any] = {}
        for key, *value in (self._split(part, level + 1, 1) for part in parts):
            if (found := self._value(key, inner[0], level + 2)) is not None:
                entries.setdefault(found, self._value(next(iter(value), None), inner[1], level + 2))
        return list(entries.items())

    def _text(self, cell: bytes, field: pa.Field) -> str:
        if self._escape and not self._quote:
            cell = re.sub(re.escape(self._escape) + b"(.)", lambda m: self._escaped.get(m[1], m[1]), cell, flags=re.S)
        try:
            return cell.decode()[: table_schemas.length_of(field)]
        except UnicodeDecodeError as error:
            raise Unreadable(f"Column {field.name!r} holds {cell[:40]!r}, which is not UTF-8.") from error


def _parsed(cell: bytes, kind: pa.DataType) -> Any:
    types = pa.types
    if types.is_integer(kind):
        match, bound = len(cell) < 100 and _WHOLE.fullmatch(cell), 1 << kind.bit_width - 1
        return int(match[1]) if match and -bound <= int(match[1]) < bound else None
    if types.is_floating(kind):
        return float(match[1]) if (match := _NUMBER.fullmatch(cell)) else None
    if types.is_decimal(kind):
        context = decimal.Context(kind.precision, decimal.ROUND_HALF_UP, traps=[])
        value = context.quantize(
            decimal.Decimal(cell.decode(errors="replace"), context), decimal.Decimal(1).scaleb(-kind.scale)
        )
        return value if value.is_finite() and b"_" not in cell else None
    if types.is_boolean(kind):
        return {b"true": True, b"false": False}.get(cell.lower())
    if types.is_binary(kind):
        return base64.b64decode(cell) if _BASE_64.fullmatch(cell) else cell
    if not (match := _MOMENT.fullmatch(cell)):
        return None
    *numbers, fraction = match.groups(b"0")
    try:
        moment = np.datetime64("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*map(int, numbers)), "us").astype(np.int64)
    except ValueError:  # 30 February, which Hive's versions read in different ways
        raise Unreadable(f"A column of type {kind} holds {cell!r}, which is no such day or time.") from None
    return int(moment) // 86_400_000_000 if types.is_date(kind) else int(moment) + int(fraction.ljust(6, b"0")[:6])
