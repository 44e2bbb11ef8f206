"""The columns that pass from the data to the predictions. Those of Parquet and ORC never leave Arrow."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from yarn_bootstrap.data.blocks import MISSING, Block, Cells, Decoded, ReadOptions
from yarn_bootstrap.data.coerce import cast
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.names import require_columns

SAMPLED_FILES = 16


class PassThrough:
    """Every part gets the same `schema`, which a sample of the files decides. `wanted` says how to read the columns."""

    def __init__(self, names: Sequence[str], sample: Reader, fed: Mapping[str, Feature], options: ReadOptions) -> None:
        stored, self._partitions = dict(sample.features), sample.partition_columns
        for name in fed.keys() & stored.keys():
            if (fed[name].dtype == BYTES) != (stored[name].dtype == BYTES):  # a column of text is read only one way
                stored[name] = Feature(fed[name].dtype, stored[name].shape)
        self.wanted = {name: stored.get(name) or Feature(BYTES) for name in names}
        arrow, is_text = _sample(sample.plan.files, names, Scanner(options, self.wanted)) if names else ({}, False)
        require_columns([name for name in names if name not in arrow], stored, "--keep")
        types = {n: _type_of(stored[n], is_text or n in self._partitions) for n in names if n in stored}
        types |= {name: kind for name, kind in arrow.items() if name not in self._partitions}
        self.schema = pa.schema([(name, types[name]) for name in names])

    def read(self, file: DataFile, block: Block, decoded: Decoded) -> list[pa.Array]:
        """A row for every record. Adds those that do not fit to the bad ones."""
        arrays = []
        for field in self.schema:
            if block.table is not None and field.name not in dict(file.partition):
                array = _column(block.table, field.name)
            elif cells := decoded.cells.get(field.name):
                array = _from_cells(field.name, self.wanted[field.name], cells, decoded.bad)
            else:
                array = None
            try:
                arrays.append(pa.nulls(block.rows, field.type) if array is None else array.cast(field.type))
            except pa.ArrowException as error:
                raise DataError(
                    f"cannot keep {field.name} of {file.uri} as {field.type}, unchanged: {error}"
                ) from error
        return arrays


def _sample(files: Sequence[DataFile], names: Sequence[str], scanner: Scanner) -> tuple[dict[str, pa.DataType], bool]:
    """The Arrow types that the first, the last and some files between have, and whether the others are all text."""
    found: dict[str, list[pa.Schema]] = {}
    is_text = True
    for index in np.unique(np.linspace(0, len(files) - 1, SAMPLED_FILES).astype(int)):
        with contextlib.closing(scanner.scan(files[index])) as blocks:
            block = next(blocks, None)
        if isinstance(block, Block):
            is_text &= block.payloads is None
            for name in names if block.table is not None else ():
                if (column := _column(block.table, name)) is not None:
                    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
                    found.setdefault(name, []).append(pa.schema([(name, kind)]))
    try:
        return {n: pa.unify_schemas(each, promote_options="permissive")[0].type for n, each in found.items()}, is_text
    except pa.ArrowException as error:
        raise DataError(f"a column to keep has different types in different files: {error}") from error


def _column(table: pa.RecordBatch, name: str) -> pa.Array | None:
    """A column, or with a dot a struct's field."""
    if name in table.schema.names:
        return table.column(table.schema.names.index(name))
    for outer, column in zip(table.schema.names, table.columns, strict=True):
        if name.startswith(f"{outer}.") and pa.types.is_struct(column.type):
            return _column(pa.record_batch(column.flatten(), [f"{outer}.{each.name}" for each in column.type]), name)
    return None


def _type_of(feature: Feature, is_text: bool) -> pa.DataType:
    kind = (pa.string() if is_text else pa.binary()) if feature.dtype == BYTES else pa.from_numpy_dtype(feature.dtype)
    return pa.list_(kind) if feature.shape else kind


def _from_cells(name: str, feature: Feature, cells: Cells, bad: dict[int, str]) -> pa.Array:
    values = pa.array(cast(name, feature, cells, bad), pa.binary() if feature.dtype == BYTES else None)
    if feature.shape:
        return pa.ListArray.from_arrays(cells.bounds().astype(np.int32), values, mask=pa.array(cells.counts == MISSING))
    for row in np.flatnonzero(cells.counts > 1).tolist():
        bad.setdefault(row, f"Feature {name!r} has {cells.counts[row]:,} values, where other records have one.")
    return values.take(pa.array(cells.bounds()[:-1], mask=cells.counts != 1))


def from_numpy(values: np.ndarray) -> pa.Array:
    """A model's output as a column, with a list for each further dimension."""
    flat = values.ravel()
    flat = flat.astype(np.float32) if values.dtype.name in ("float16", "bfloat16") else flat  # Spark reads neither
    array = pa.array(flat, pa.binary() if values.dtype == BYTES else None)
    for axis in reversed(range(1, values.ndim)):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1, dtype=np.int32) * values.shape[axis]
        array = pa.ListArray.from_arrays(offsets, array)
    return array
