"""Reads Parquet by row group and ORC by stripe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet

from yarn_bootstrap.data.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    MAX_RECORD_BYTES,
    MISSING,
    Block,
    Cells,
    Damage,
    Decoded,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
)
from yarn_bootstrap.data.files import Split, splits_at
from yarn_bootstrap.data.formats.compression import CUT_OFF
from yarn_bootstrap.data.formats.examples import nest
from yarn_bootstrap.data.formats.source import Source

_SPARK_VECTOR = ["type", "size", "indices", "values"]


@contextlib.contextmanager
def _decoding(source: Source, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"{what} cannot be read ({source.blame(error).strip().rstrip('.')}).{advice}") from error


def _open(source: Source, kind: str) -> Any:
    with _decoding(source, f"The {kind} footer", f" {CUT_OFF}"):
        file = pa.PythonFile(source, mode="r")
        if kind == "ORC":
            return pyarrow.orc.ORCFile(file)
        return pyarrow.parquet.ParquetFile(
            file, buffer_size=64 << 10, pre_buffer=False, page_checksum_verification=True
        )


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
        names = (file.schema if kind == "ORC" else file.schema_arrow).names
    if wanted is not None:
        structs = {name[:at] for name in wanted for at, letter in enumerate(name) if letter == "."}
        names = [name for name in names if name in wanted or name in structs] or names[:1]
    return (_stripes if kind == "ORC" else _row_groups)(source, file, split, names, wanted)


def _row_groups(source: Source, file: Any, split: Split, names: list[str], wanted: Wanted) -> Iterator[Block | Damage]:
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
            rows = _rows_at_once(group.num_rows, 4 * size)  # dictionaries and runs make it look small
            with _decoding(source, "The Parquet row group"):
                for batch in file.iter_batches(rows, [index], names, use_threads=False):
                    batch.validate(full=True)
                    yield from _blocks_of(batch, wanted, place(before + done + 1))
                    done += batch.num_rows
            if done < group.num_rows:
                raise Unreadable(f"The Parquet row group has {done:,} of its {group.num_rows:,} rows.")
        except Unreadable as error:
            yield Damage(place(before + done + 1), str(error), max(1, group.num_rows - done))
        before += group.num_rows


def _stripes(source: Source, file: Any, split: Split, names: list[str], wanted: Wanted) -> Iterator[Block | Damage]:
    for index in split.share(file.nstripes, source.size):
        # pyarrow tells neither where a stripe starts nor how many rows come before it.
        place = Place(1, index * source.size // file.nstripes, note=f" or so, counting records in stripe {index + 1:,}")
        try:
            with _decoding(source, "The ORC stripe"):
                stripe = file.read_stripe(index, names)
                stripe.validate(full=True)
        except Unreadable as error:
            yield Damage(place, str(error), estimate=file.nrows // file.nstripes)
        else:
            yield from _blocks_of(stripe, wanted, place)


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(BLOCK_ROWS, BLOCK_BYTES * rows // max(size, 1)))


def _blocks_of(batch: pa.RecordBatch, wanted: Wanted, first: Place) -> Iterator[Block]:
    step = _rows_at_once(batch.num_rows, batch.nbytes // 2)
    for start in range(0, batch.num_rows, step):
        part = batch.slice(start, step)
        yield Block(part.num_rows, functools.partial(decode, part, wanted), first.after(start).after, table=part)


def decode(batch: pa.RecordBatch, wanted: Wanted) -> Decoded:
    decoded = Decoded({})
    columns = [leaf for pair in zip(batch.schema.names, batch.columns, strict=True) for leaf in _leaves(*pair)]
    for name, column in columns:
        if wanted is not None and name not in wanted:
            continue
        if name in decoded.cells:
            decoded.bad |= dict.fromkeys(range(batch.num_rows), f"Two columns are called {name!r}.")
        elif cells := _cells(name, column, decoded.bad):
            decoded.cells[name] = cells
        elif wanted is None:
            decoded.left_out[name] = f"its type is {column.type}"
        else:
            cause = f"Column {name!r} has the type {column.type}, which cannot be a feature."
            decoded.bad |= dict.fromkeys(range(batch.num_rows), cause)
    return decoded


def _leaves(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if not pa.types.is_struct(column.type) or _is_vector(column.type):
        yield name, column
    else:
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", child)


def _is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _lengths(lists: pa.Array, null: int) -> np.ndarray:
    return pc.list_value_length(lists).cast(pa.int64()).fill_null(null).to_numpy(zero_copy_only=False, writable=True)


def _cells(name: str, column: pa.Array, bad: dict[int, str]) -> Cells | None:
    if _is_vector(column.type):
        return _vectors(name, column, bad)
    if not _is_list(column.type):
        values = _numpy(column.drop_null())
        return None if values is None else Cells(values, np.where(np.asarray(column.is_null()), MISSING, 1))
    inner, counts = column.flatten(), _lengths(column, MISSING)
    flat = inner.flatten() if _is_list(inner.type) else inner
    if (values := _numpy(flat.drop_null())) is None:
        return None
    cells = Cells(values, counts, shape=(None,))
    if flat is not inner:
        cells = nest(values, _lengths(inner, 0), np.repeat(np.arange(len(counts)), np.maximum(counts, 0)), len(counts))
        cells.counts[counts == MISSING] = MISSING
    if flat.null_count:
        nulls = np.asarray(flat.is_null())
        cells.values = np.full(len(flat), b"" if values.dtype == object else 0, values.dtype)
        cells.values[~nulls] = values
        for row, _ in cells.rows_of(nulls):
            bad.setdefault(row, f"Feature {name!r} has a null inside its list.")
    return cells


def _numpy(values: pa.Array) -> np.ndarray | None:
    """Numbers as they are, decimals as int64 or float64, and text, dates and times as bytes. None for all else."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind, types = values.type, pa.types
    if types.is_null(kind):
        return np.empty(0)
    if types.is_decimal(kind):
        whole = kind.scale == 0 and kind.precision <= 18
        values = values.cast(pa.int64()) if whole else values.cast(pa.string())
        values = values.cast(pa.float64()) if kind.scale > 0 else values  # the longest ids stay exact, as text
    elif types.is_duration(kind):
        values = values.cast(pa.int64())
    elif types.is_timestamp(kind):
        values = values.cast(pa.timestamp(kind.unit)).cast(pa.string())  # in UTC, which needs no zone database
    elif types.is_temporal(kind):
        values = values.cast(pa.string())
    elif types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return None
    if not types.is_primitive(values.type):
        values = values.cast(pa.large_binary())
    return values.to_numpy(zero_copy_only=False, writable=True)


def _vectors(name: str, column: pa.Array, bad: dict[int, str]) -> Cells:
    """Spark ML's vectors, the sparse ones made dense."""
    vectors = []
    for row, vector in enumerate(column.to_pylist()):
        dense = np.array(vector["values"] or [] if vector else [], np.float64)
        if vector and vector["type"] == 0:
            size, indices = vector["size"] or 0, vector["indices"] or []
            sound = len(indices) == len(dense) and all(0 <= index < size for index in indices)
            if sound and 0 <= size * dense.itemsize * len(column) <= MAX_RECORD_BYTES:
                values, dense = dense, np.zeros(size)
                dense[indices] = values
            else:
                bad.setdefault(row, f"Feature {name!r} is a sparse vector of size {size:,}, and cannot be made dense.")
        vectors.append(dense)
    counts = np.where(np.asarray(column.is_null()), MISSING, list(map(len, vectors)))
    return Cells(np.concatenate(vectors), counts, shape=(None,))
