"""Which rows of a data file its table has deleted. What cannot be read here is never passed over."""

import base64
import contextlib
import functools
import string
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap import extras, storage
from yarn_bootstrap.data import changes, table_schemas
from yarn_bootstrap.data.blocks import Damage, ReadOptions
from yarn_bootstrap.data.files import DataFile, Deletes, InTable, Snapshot
from yarn_bootstrap.data.formats import calendars
from yarn_bootstrap.errors import DataError

CACHED_FILES = 64  # of deletes
_PORTABLE = (1681511377).to_bytes(4, "little")  # starts a bitmap of 64 bits
_Z85 = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
_BASE_85 = string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"


def from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(str.maketrans(_Z85, _BASE_85)))


def positions(file: DataFile) -> np.ndarray:
    """In order. One that several files delete is there several times."""
    assert file.table
    found = []
    for each in (each for each in file.table.deletes if each.kind != "equal"):
        with _reading(file, each):
            if each.kind in ("vector", "inline"):
                found.append(_vector(each))
            else:
                by_path = (_puffin if each.kind == "puffin" else _positions)(each.uri, each.size)
                found.append(by_path.get(each.detail, np.zeros(0, np.int64)))
    return np.sort(np.concatenate(found))


def equal_to(file: DataFile, schema: pa.Schema) -> list[tuple[list[str], set[Any]]]:
    """Columns, each with the values that mark a row as deleted."""
    assert file.table
    groups: dict[tuple[int, ...], list[Deletes]] = {}
    for each in (each for each in file.table.deletes if each.kind == "equal"):
        groups.setdefault(each.detail, []).append(each)
    names = {table_schemas.id_of(field): field.name for field in schema}
    found = []
    for ids, some in groups.items():
        fields = tuple(schema.field(names[number]) for number in ids)
        stored = table_schemas.dump(
            pa.schema(
                [
                    pa.field(str(n), field.type, metadata={table_schemas.ID: str(ids[n])})
                    for n, field in enumerate(fields)
                ],
                schema.metadata,
            )
        )
        for each in some:
            with _reading(file, each):
                _keys_in(each.uri, each.size, stored)
        found.append(([field.name for field in fields], _all_keys(tuple(some), stored)))
    return found


def keys_of(columns: Sequence[pa.Array]) -> Iterator[tuple[Any, ...]]:
    """A null equals a null here, and a NaN a NaN."""
    plain = [
        each.view(pa.int32() if each.type.bit_width == 32 else pa.int64())
        if calendars.has_date(each.type)
        else each.cast(pa.string())
        if pa.types.is_floating(each.type)
        else each
        for each in columns
    ]
    return zip(*(each.to_pylist() for each in plain), strict=True)


@contextlib.contextmanager
def _reading(file: DataFile, deletes: Deletes) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise changes.gone(deletes.uri, file) from error
    except (ValueError, IndexError) as error:
        raise DataError(f"cannot read which rows of {file.uri} are deleted\n  {deletes.uri:.300}: {error}") from error


def _vector(deletes: Deletes) -> np.ndarray:
    if deletes.kind == "inline":
        data = from_z85(deletes.uri)[: deletes.size]
    else:
        with storage.open_input(deletes.uri) as file:
            file.seek(min(deletes.detail, file.size()))
            framed = file.read(deletes.size + 8)
        data, size, checksum = framed[4:-4], int.from_bytes(framed[:4]), int.from_bytes(framed[-4:])
        if (size, checksum) != (deletes.size, zlib.crc32(data)):
            raise ValueError("its size or its checksum is wrong")
    if not data.startswith(_PORTABLE):
        raise ValueError("it is a deletion vector of an unknown kind")
    return np.array(extras.load("pyroaring", "delta").BitMap64.deserialize(data[4:]).to_array(), np.int64)


@functools.lru_cache(CACHED_FILES)
def _puffin(uri: str, size: int) -> dict[str, np.ndarray]:
    puffin = extras.load("pyiceberg.table.puffin", "iceberg").PuffinFile(storage.read_bytes(uri))
    vectors = extras.load("pyiceberg.table.deletion_vector", "iceberg").deletion_vectors_from_puffin_file(puffin)
    return {each.referenced_data_file: np.array(each.to_vector().to_pylist(), np.int64) for each in vectors}


def _batches(uri: str, size: int, schema: str) -> Iterator[pa.RecordBatch]:
    """A file of deletes is in any format that a data file can be."""
    from yarn_bootstrap.data.formats.scan import Scanner

    if not storage.stat(uri):
        raise FileNotFoundError(uri)
    for block in Scanner(ReadOptions()).scan(DataFile(uri, size, table=InTable(Snapshot(uri, schema=schema)))):
        if isinstance(block, Damage):
            raise ValueError(block.cause)
        yield block.table


@functools.lru_cache(CACHED_FILES)
def _positions(uri: str, size: int) -> dict[str, np.ndarray]:
    found: dict[str, list[np.ndarray]] = {}
    for batch in _batches(uri, size, table_schemas.dump(pa.schema({"file_path": pa.string(), "pos": pa.int64()}))):
        if batch["pos"].null_count or batch["file_path"].null_count:
            raise ValueError("it lacks paths or positions")
        for path in batch["file_path"].unique():
            some = batch["pos"].filter(pc.equal(batch["file_path"], path))
            found.setdefault(path.as_py(), []).append(some.to_numpy())
    return {path: np.concatenate(some) for path, some in found.items()}


@functools.lru_cache(16 * CACHED_FILES)
def _keys_in(uri: str, size: int, schema: str) -> set[Any]:
    return {key for batch in _batches(uri, size, schema) for key in keys_of(batch.columns)}


@functools.lru_cache(4)
def _all_keys(some: tuple[Deletes, ...], schema: str) -> set[Any]:
    sets = [_keys_in(each.uri, each.size, schema) for each in some]
    return set().union(*sets) if sets[1:] else sets[0]
