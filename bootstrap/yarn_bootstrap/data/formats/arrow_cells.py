"""Turns Arrow's columns into features' cells. A value arrives as Spark would read it, or its record is bad."""

import collections
import decimal
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data.blocks import (
    BLOCK_ROWS,
    MAX_RECORD_BYTES,
    MISSING,
    Block,
    Cells,
    Decoded,
    Place,
    Wanted,
    block_bytes,
)
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.formats import calendars, nested
from yarn_bootstrap.data.formats.avro_types import UNREAD
from yarn_bootstrap.data.formats.examples import nest

_SPARK_VECTOR = ["type", "size", "indices", "values"]


class Unusable(Exception):
    """The message is a sentence that names the column."""


def needed(names: Sequence[str], wanted: Collection[str] | None) -> list[str]:
    """Those of a file's columns that may hold a wanted feature."""
    if wanted is None:
        return list(names)
    stems = {name[:at].lower() for name in wanted for at, letter in enumerate(f"{name}.") if letter == "."}
    return [name for name in names if name.lower() in stems]


def rows_at_once(rows: int, size: int, columns: int) -> int:
    return max(1, min(BLOCK_ROWS, block_bytes(columns) * rows // max(size, 1)))


def blocks_of(batch: pa.RecordBatch, wanted: Wanted, first: Place, kept: np.ndarray | None = None) -> Iterator[Block]:
    """`kept` says where each row was among the stored ones, if some have been left out."""
    structs = (batch.column(at) for at, kind in enumerate(batch.schema.types) if isinstance(kind, pa.StructType))
    vectors = (each for column in structs for each in _vectors_in(column))
    dense = sum(8 * max(0, pc.max(each.field("size")).as_py() or 0) for each in vectors)
    step = rows_at_once(batch.num_rows, batch.get_total_buffer_size() // 2 + dense * batch.num_rows, batch.num_columns)
    for start in range(0, batch.num_rows, step):
        part = batch.slice(start, step) if step < batch.num_rows else batch
        place = functools.partial(_place, first, start, kept)
        yield Block(part.num_rows, functools.partial(decode, part, wanted), place, table=part)


def _place(first: Place, start: int, kept: np.ndarray | None, row: int) -> Place:
    return first.after(start + row if kept is None else int(kept[start + row]))


def _vectors_in(column: pa.Array) -> list[pa.Array]:
    if not isinstance(column, pa.StructArray):
        return []
    return [column] if _is_vector(column.type) else [each for part in column.flatten() for each in _vectors_in(part)]


def _is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR


def _parts(column: pa.Array) -> list[tuple[str, pa.Array]]:
    """The fields of a struct. Those of a list of structs, or of a map, are lists."""
    if pa.types.is_struct(kind := column.type):
        return [] if _is_vector(kind) else list(zip((field.name for field in kind), column.flatten(), strict=True))
    if pa.types.is_map(kind):
        pairs = zip(("key", "value"), nested.children(column), strict=True)
        return [(name, nested.listed_like(column, part)) for name, part in pairs]
    if nested.is_list(kind) and nested.holds(kind, pa.types.is_struct):
        return [(name, nested.listed_like(column, part)) for name, part in _parts(column.flatten())]
    return []


class Tree:
    """A batch's columns and all that is in them, by dotted names."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.leaves: list[tuple[str, pa.Array, bool]] = []  # each with whether it is within a list or a map
        self._nodes: dict[str, list[tuple[str, pa.Array]]] = collections.defaultdict(list)  # by name in lower case
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            self._add(name, column, False)

    def _add(self, name: str, column: pa.Array, is_listed: bool) -> None:
        column = column.storage if isinstance(column, pa.ExtensionArray) and column.type != UNREAD else column
        self._nodes[name.lower()].append((name, column))
        if not (parts := _parts(column) if column.type.num_fields else []):
            self.leaves.append((name, column, is_listed))
        for inner, part in parts:
            self._add(f"{name}.{inner}", part, is_listed or not pa.types.is_struct(column.type))

    def find(self, name: str) -> pa.Array | None:
        """In any letter case, as in Spark. MAP.KEY is that key's value. None if it is absent. Raises Unusable."""
        alike = self._nodes.get(name.lower(), [])
        if len(found := [each for each in alike if each[0] == name] or alike) > 1:
            spellings = " and ".join(dict.fromkeys(repr(spelling) for spelling, _ in found))
            raise Unusable(f"Two columns are called {spellings}.")
        if found:
            return found[0][1]
        for at in reversed([at for at, letter in enumerate(name) if letter == "."]):
            if name[:at].lower() in self._nodes and (outer := self.find(name[:at])) is not None:
                if pa.types.is_map(outer.type) and outer.type.key_type in (pa.string(), pa.large_string()):
                    return pc.map_lookup(outer, pa.scalar(name[at + 1 :], outer.type.key_type), "first")
                if pa.types.is_map(outer.type) or not (_parts(outer) or nested.holds(outer.type, pa.types.is_null)):
                    raise Unusable(f"Column {name[:at]!r} has the type {outer.type}, and so no field {name!r}.")
                break
        return None


def decode(batch: pa.RecordBatch, wanted: Wanted) -> Decoded:
    decoded, tree = Decoded({}), Tree(batch)
    listed = {name for name, _, is_listed in tree.leaves if is_listed}
    for name in dict.fromkeys(name for name, *_ in tree.leaves) if wanted is None else wanted:
        try:
            if (column := tree.find(name)) is None:
                continue
            if cells := _cells(name, column, wanted[name] if wanted else None, decoded.bad):
                decoded.cells[name], cells.in_structs = cells, name in listed
            elif wanted is None:
                decoded.left_out[name] = f"its type is {column.type}"
            else:
                raise Unusable(f"Column {name!r} has the type {column.type}, which cannot be a feature.")
        except Unusable as error:
            decoded.bad |= dict.fromkeys(range(batch.num_rows), str(error))
    return decoded


def _cells(name: str, column: pa.Array, feature: Feature | None, bad: dict[int, str]) -> Cells | None:
    if _is_vector(column.type):
        return _dense(name, column, bad)
    is_list = nested.is_list(column.type)
    inner = column.flatten() if is_list else column
    flat = inner.flatten() if is_list and nested.is_list(inner.type) else inner
    flat = flat.dictionary_decode() if pa.types.is_dictionary(flat.type) else flat
    if (values := _numpy(present := flat.drop_null() if flat.null_count else flat, feature)) is None:
        return None
    if not is_list:
        counts = np.where(np.asarray(flat.is_null()), MISSING, 1) if flat.null_count else np.ones(len(flat), np.int64)
        cells = Cells(values, counts)
    elif nested.is_list(inner.type):
        counts = nested.lengths(column, MISSING)
        owners = np.repeat(np.arange(len(counts)), np.maximum(counts, 0))
        cells = nest(values, nested.lengths(inner), owners, len(counts))
        cells.counts[counts == MISSING] = MISSING
    else:
        cells = Cells(values, nested.lengths(column, MISSING), shape=(None,))
    if is_list and flat.null_count:
        cells.nulls = np.asarray(flat.is_null())
        cells.values = np.full(len(flat), b"" if values.dtype == object else 0, values.dtype)
        cells.values[~cells.nulls] = values
    if feature and feature.dtype.kind in "biu" and pa.types.is_decimal(present.type):
        _make_whole(name, cells, feature, bad)
    cells.were_whole = values.dtype.kind == "f" and pa.types.is_decimal(present.type) and present.type.scale <= 0
    return cells


def _numpy(values: pa.Array, feature: Feature | None) -> np.ndarray | None:
    """Numbers as they are, and text, dates and times as bytes. None for all else."""
    kind, types = values.type, pa.types
    if types.is_null(kind):
        return np.empty(0)
    if types.is_decimal(kind):
        values = _from_decimals(values, feature)
    elif types.is_duration(kind):
        values = values.cast(pa.int64())
    elif types.is_interval(kind) or types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return None
    elif types.is_temporal(kind):
        values = calendars.as_text(values)
    if not types.is_primitive(values.type):
        values = values.cast(pa.large_binary())
    return values.to_numpy(zero_copy_only=False, writable=True)


def _from_decimals(values: pa.Array, feature: Feature | None) -> pa.Array:
    """As the feature wants them. With none, the longest ids stay exact, as text."""
    kind, wanted = values.type, feature and feature.dtype.kind
    if kind.scale == 0 and kind.precision <= 18 and wanted != BYTES.kind:
        return values.cast(pa.decimal128(18, 0)).cast(pa.int64())
    texts = values.cast(pa.string())
    return texts.cast(pa.float64()) if wanted == "f" or (not wanted and kind.scale > 0) else texts


def _make_whole(name: str, cells: Cells, feature: Feature, bad: dict[int, str]) -> None:
    """From decimals as text. A float on the way would change long ones."""
    if cells.values.dtype != BYTES:
        return
    kind = np.iinfo(np.uint64 if feature.dtype == np.uint64 else np.int64)
    numbers = [decimal.Decimal(text.decode() or 0) for text in cells.values.tolist()]
    wrong = np.array([not (kind.min <= each <= kind.max and each == int(each)) for each in numbers], bool)
    for row, text in cells.rows_of(wrong):
        bad.setdefault(row, f"Feature {name!r} holds {text.decode()}, which does not fit its type {feature.type_name}.")
    cells.values = np.array([0 if no else int(each) for each, no in zip(numbers, wrong, strict=True)], kind.dtype)


def _dense(name: str, column: pa.Array, bad: dict[int, str]) -> Cells:
    """Spark ML's vectors, the sparse ones made dense."""
    vectors = []
    for row, vector in enumerate(column.to_pylist()):
        dense = np.array(vector["values"] or [] if vector else [], np.float64)
        if vector and vector["type"] == 0:
            size, indices = vector["size"] or 0, vector["indices"] or []
            sound = len(indices) == len(dense) and all(index is not None and 0 <= index < size for index in indices)
            if sound and 0 <= size * dense.itemsize <= MAX_RECORD_BYTES:
                values, dense = dense, np.zeros(size)
                dense[indices] = values
            else:
                bad.setdefault(row, f"Feature {name!r} is a sparse vector of size {size:,}, and cannot be made dense.")
        vectors.append(dense)
    counts = np.where(np.asarray(column.is_null()), MISSING, list(map(len, vectors)))
    return Cells(np.concatenate(vectors), counts, shape=(None,))


def texts_of(values: pa.Array) -> list[str | None]:
    """What `table_schemas.scalar` turns into these values again."""
    if "binary" in str(values.type):
        return [None if each is None else each.decode("latin-1") for each in values.to_pylist()]
    present = values.drop_null()
    texts = iter(
        (calendars.as_text(present) if pa.types.is_temporal(values.type) else present.cast(pa.string())).to_pylist()
    )
    return [next(texts) if is_valid else None for is_valid in values.is_valid().to_pylist()]
