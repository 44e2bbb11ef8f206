"""The columns that pass from the data to the predictions. Those that come as Arrow never leave it."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from yarn_bootstrap.data.blocks import MISSING, Block, Cells, Decoded, ReadOptions, spellings
from yarn_bootstrap.data.coerce import cast
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats.arrow_cells import Tree, Unusable
from yarn_bootstrap.data.formats.avro_types import UNREAD
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.reader import Reader
from yarn_bootstrap.data.schema import spelled
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.names import require_columns

SAMPLED_FILES = 16


class PassThrough:
    """Every part gets the same `schema`, which a sample of the files decides. `wanted` says how to read the columns."""

    def __init__(self, names: Sequence[str], sample: Reader, fed: Mapping[str, Feature], options: ReadOptions) -> None:
        stored, self._partitions = dict(sample.features), sample.partition_columns
        known = spellings(stored, names)
        stored = {known.get(name, name): feature for name, feature in stored.items()}
        self._partitions = [known.get(name, name) for name in self._partitions]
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
        arrays, tree = [], block.table is not None and Tree(block.table)
        for field in self.schema:
            if tree and field.name not in dict(spelled(file.partition, self.wanted)):
                array = _column(file, tree, field.name)
            elif cells := decoded.cells.get(field.name):
                array = _from_cells(field.name, self.wanted[field.name], cells, decoded.bad)
            else:
                array = None
            try:
                arrays.append(pa.nulls(block.rows, field.type) if array is None else _unchanged(array, field.type))
            except (pa.ArrowException, ValueError) as error:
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
                if (column := _column(files[index], Tree(block.table), name)) is not None:
                    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
                    found.setdefault(name, []).append(pa.schema([(name, kind)]))
    try:
        return {n: pa.unify_schemas(each, promote_options="permissive")[0].type for n, each in found.items()}, is_text
    except pa.ArrowException as error:
        raise DataError(f"a column to keep has different types in different files: {error}") from error


def _column(file: DataFile, tree: Tree, name: str) -> pa.Array | None:
    try:
        if (column := tree.find(name)) is not None and column.type == UNREAD:
            raise Unusable(f"It is {UNREAD.type_name}.")
    except Unusable as error:
        raise DataError(f"cannot keep {name} of {file.uri}. {error}") from None
    return column


def _unchanged(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's cast may round a decimal or a float, and drops the fields of a struct that `kind` lacks."""
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    found = array.cast(kind)
    if array.type == kind or array.null_count == len(array) or (back := found.cast(array.type)).equals(array):
        return found
    whole = {"window": len(array), "container_window": 1 << 30, "element_size_limit": 1 << 30}
    if back.to_string(**whole) != array.to_string(**whole):  # since NaN is unequal to itself
        raise ValueError(f"it is {array.type} there")
    return found


def _type_of(feature: Feature, is_text: bool) -> pa.DataType:
    kind = (pa.string() if is_text else pa.binary()) if feature.dtype == BYTES else pa.from_numpy_dtype(feature.dtype)
    return pa.list_(kind) if feature.shape else kind


def _from_cells(name: str, feature: Feature, cells: Cells, bad: dict[int, str]) -> pa.Array:
    values = pa.array(
        cast(name, feature, replace(cells, nulls=None), bad, True),
        pa.binary() if feature.dtype == BYTES else None,
        cells.nulls,
    )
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
