"""Reads Parquet by row group and ORC by stripe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet

from yarn_bootstrap.data.blocks import (
    BLOCK_ROWS,
    MAX_RECORD_BYTES,
    Block,
    Damage,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
)
from yarn_bootstrap.data.files import Split, splits_at
from yarn_bootstrap.data.formats import calendars, nested
from yarn_bootstrap.data.formats.arrow_cells import rows_at_once
from yarn_bootstrap.data.formats.compression import CUT_OFF
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.data.formats.view import View

NARROW_BLOCKS = 8  # that are decoded at once if rows are small, since a view costs the same for each batch


@contextlib.contextmanager
def _decoding(source: Source, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"{what} cannot be read ({source.blame(error).strip().rstrip('.')}).{advice}") from error


def _open(source: Source, kind: str) -> Any:
    file = pa.PythonFile(source, mode="r")
    try:
        with _decoding(source, f"The {kind} footer"):
            if kind == "ORC":
                return pyarrow.orc.ORCFile(file)
            return pyarrow.parquet.ParquetFile(
                file,
                buffer_size=64 << 10,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds reach only from 1677 to 2262
            )
    except Unreadable as error:
        source.seek(source.size - 4)
        if source.read(4)[:3] in (b"PAR", b"ORC"):
            raise
        raise Unreadable(f"{error} {CUT_OFF}") from error


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    file = _open(source, source.kind)
    groups = file.nstripes if source.kind == "ORC" else file.num_row_groups
    count = min(groups, source.size // target)
    return splits_at([groups * part // count * source.size // groups for part in range(count)], source.size)


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return functools.partial(_blocks, wanted=wanted)


def _blocks(source: Source, split: Split, wanted: Wanted) -> Iterator[Block | Damage]:
    file = _open(source, kind := source.kind)
    with _decoding(source, f"The {kind} schema"):
        if kind == "ORC":  # Iceberg counts days as Arrow does, and says nothing of it
            is_iceberg = any(b"iceberg.id" in (field.metadata or ()) for field in file.schema)
            schema, zone = file.schema, "UTC" if file.writer == "ORC_JAVA" and not is_iceberg else None
        else:
            schema, zone = file.schema_arrow, calendars.julian_zone(file.metadata.metadata or {})
    return (_stripes if kind == "ORC" else _row_groups)(source, file, split, View(source, schema, wanted, zone))


def _row_groups(source: Source, file: Any, split: Split, view: View) -> Iterator[Block | Damage]:
    share = split.share(file.num_row_groups, source.size)
    before = sum(file.metadata.row_group(index).num_rows for index in range(share.start))
    for index in share:
        group, done = file.metadata.row_group(index), 0
        if group.num_rows <= 0:
            continue
        # The exact offset is in group.column(0), but that aborts the process if the footer is damaged.
        offset, size = index * source.size // file.num_row_groups, group.total_byte_size
        place = functools.partial(Place, offset=offset, note=f" or so, where row group {index + 1:,} starts")
        try:
            if size > MAX_RECORD_BYTES * group.num_rows:
                raise Unreadable(f"Rows take {size // group.num_rows:,} bytes, and the limit is {MAX_RECORD_BYTES:,}.")
            rows = rows_at_once(group.num_rows, 4 * size, group.num_columns)  # dictionaries make it look small
            rows *= NARROW_BLOCKS if rows == BLOCK_ROWS else 1
            with _decoding(source, "The Parquet row group"):
                for batch in file.iter_batches(rows, [index], view.columns, use_threads=False):
                    batch.validate(full=True)
                    yield from view.blocks(batch, place(before + done + 1), before + done)
                    done += batch.num_rows
            if done < group.num_rows:
                raise Unreadable(f"The Parquet row group has {done:,} of its {group.num_rows:,} rows.")
        except Unreadable as error:
            advice = " Leave encrypted columns out with --columns." * ("crypt" in str(error))
            yield Damage(place(before + done + 1), f"{error}{advice}", max(1, group.num_rows - done))
        before += group.num_rows


def _stripes(source: Source, file: Any, split: Split, view: View) -> Iterator[Block | Damage]:
    for index in split.share(file.nstripes, source.size):
        # pyarrow tells neither where a stripe starts nor how many rows come before it.
        place = Place(1, index * source.size // file.nstripes, note=f" or so, counting records in stripe {index + 1:,}")
        try:
            with _decoding(source, "The ORC stripe"):
                stripe = _read_stripe(source, file, index, view.columns)
                stripe.validate(full=True)
                before = _orc_reader(source, []).read_stripe(index).row_offset if index and view.has_positions else 0
                blocks = list(view.blocks(stripe, place, before))
        except Unreadable as error:
            yield Damage(place, str(error), estimate=file.nrows // file.nstripes)
        else:
            yield from blocks


def _read_stripe(source: Source, file: Any, index: int, names: list[str]) -> pa.RecordBatch:
    """pyarrow gives timestamps only as nanoseconds. Columns that those cannot hold are read again, more slowly."""
    try:
        return file.read_stripe(index, names)
    except pa.ArrowInvalid as error:
        if "out of range for nanosecond" not in str(error):
            raise
    fields = [field for field in file.schema if field.name in names]
    far = [field.name for field in fields if nested.holds(field.type, pa.types.is_timestamp)]
    others = file.read_stripe(index, [name for name in names if name not in far])
    rows, columns = _orc_reader(source, far).read_stripe(index).read(), []
    for field in fields:
        values = [row[field.name] for row in rows] if field.name in far else None
        columns.append(others[field.name] if values is None else pa.array(values, _in_microseconds(field.type)))
    return pa.record_batch(columns, pa.schema(f.with_type(c.type) for f, c in zip(fields, columns, strict=True)))


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    empty = pa.array([], kind)
    return nested.each_leaf(empty, pa.types.is_timestamp, lambda each: each.cast(pa.timestamp("us", each.type.tz))).type


class _AsNumber:
    """A converter for pyorc, whose own make Python's dates, which end at the year 9999."""

    to_orc = None  # which it looks for

    @staticmethod
    def from_orc(*stored: Any) -> int:
        return stored[0] if len(stored) == 1 else stored[0] * 1_000_000 + stored[1] // 1000


def _orc_reader(source: Source, names: list[str]) -> Any:
    import pyorc

    kinds = (pyorc.TypeKind.DATE, pyorc.TypeKind.TIMESTAMP, pyorc.TypeKind.TIMESTAMP_INSTANT)
    converters: Any = dict.fromkeys(kinds, _AsNumber)
    return pyorc.Reader(source.stream, column_names=names, struct_repr=pyorc.StructRepr.DICT, converters=converters)
