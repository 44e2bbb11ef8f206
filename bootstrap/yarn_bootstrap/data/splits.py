"""Cuts files into splits, the units of work that are handed to workers.

A checkpoint stores positions by split index, so the numbers and rules here are a stored format.
"""

import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from yarn_bootstrap.data import changes
from yarn_bootstrap.data.blocks import Unreadable
from yarn_bootstrap.data.files import (
    Condition,
    DataFile,
    Deletes,
    InTable,
    Signature,
    Snapshot,
    Split,
    even_splits,
    snapshots_of,
)
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.data.formats.table import identify
from yarn_bootstrap.errors import DataError

VERSION = 1
WANTED_SPLITS = 256
MIN_SPLIT_BYTES = 16 << 10
MAX_SPLIT_BYTES = 64 << 20
MAX_WALKED_BYTES = 256 << 20  # up to this total, every boundary comes from a walk over the headers or lines
MIN_SEARCHED_SPLIT_BYTES = 16 << 20  # beyond it each is searched for, which has to stay a small part of the reading
MAX_OPENED_FILES = 512
_WHOLE_SUFFIXES = (".gz", ".deflate", ".snappy", ".lz4", ".bz2", ".zst", ".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Plan:
    files: tuple[DataFile, ...]
    splits: tuple[Split, ...]

    @functools.cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the files' names or sizes change, or the splits do."""
        return hashlib.sha256(self._json(_fields_of)).hexdigest()[:32]

    def to_bytes(self) -> bytes:
        snapshots = {each: number for number, each in enumerate(snapshots_of(self.files))}
        tables = [file.table and [snapshots[file.table.snapshot], *_table_fields(file.table)] for file in self.files]
        more = [[list(vars(each).values()) for each in snapshots], tables] if snapshots else []
        return zlib.compress(self._json(_signed_fields_of, *more))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        try:
            version, files, splits, *more = json.loads(zlib.decompress(data))
            if version != VERSION:
                raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
            listed = list(map(_file_from, files))
            if more:
                snapshots = [Snapshot(*_tuples(fields)) for fields in more[0]]
                tables = (fields and _table_from(snapshots, *_tuples(fields)) for fields in more[1])
                listed = [replace(file, table=table) for file, table in zip(listed, tables, strict=True)]
            return cls(tuple(listed), tuple(Split(*split) for split in splits))
        except (zlib.error, TypeError, ValueError) as error:
            raise DataError(f"cannot read the stored list of splits: {error}") from error

    def _json(self, fields_of: Callable[[DataFile], list[Any]], *more: Any) -> bytes:
        fields = [VERSION, list(map(fields_of, self.files)), self.splits, *more]
        return json.dumps(fields, separators=(",", ":")).encode()


def _fields_of(file: DataFile) -> list[Any]:
    table = file.table
    more = [table.snapshot.version, table.snapshot.schema_id, *_table_fields(table)] if table else []
    return [file.uri, file.size, file.partition, file.labels and _fields_of(file.labels), *more]


def _table_fields(table: InTable) -> list[Any]:
    return [table.constants, table.deletes, table.text_format, table.where, table.unless]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _table_from(
    snapshots: list[Snapshot], number: int, constants: Any, deletes: Any, text: str, *asked: Any
) -> InTable:
    where, *unless = (tuple(Condition(*each) for each in some) for some in (asked[0], *asked[1]))
    return InTable(snapshots[number], constants, tuple(Deletes(*each) for each in deletes), text, where, tuple(unless))


def _signed_fields_of(file: DataFile) -> list[Any]:
    return [*_fields_of(file)[:3], file.labels and _signed_fields_of(file.labels), file.mtime, file.signature]


def _file_from(fields: list[Any]) -> DataFile:
    uri, size, partition, labels, *rest = fields
    mtime, signature = rest or (0.0, None)
    folders = tuple(map(tuple, partition))
    return DataFile(uri, size, folders, labels and _file_from(labels), mtime, signature and Signature(*signature))


def make_plan(files: Iterable[DataFile]) -> Plan:
    """Cut files into splits. The same files always give the same plan. Only so many of them are opened."""
    files = tuple(files)
    target = min(max(sum(file.size for file in files) // WANTED_SPLITS, MIN_SPLIT_BYTES), MAX_SPLIT_BYTES)
    large = [index for index, file in enumerate(files) if file.size >= 2 * target]
    files = tuple(changes.signed(files, large if len(large) <= MAX_OPENED_FILES else ()))
    is_walked = sum(files[index].size for index in large) <= MAX_WALKED_BYTES
    searched = None if is_walked else max(target, MIN_SEARCHED_SPLIT_BYTES)
    if len(large) <= MAX_OPENED_FILES:
        with ThreadPoolExecutor(8) as pool:
            cuts = list(pool.map(lambda index: _cut(files[index], target, searched), large))
    else:
        # Too many to open. A suffix that misleads costs only balance, since the reader goes by the content.
        large = [index for index in large if not files[index].uri.endswith(_WHOLE_SUFFIXES)]
        cuts = [even_splits(files[index].size, files[index].size // target) for index in large]
    cut = dict(zip(large, cuts, strict=True))
    each = ((index, cut.get(index) or [Split(0, 0, file.size, 0)]) for index, file in enumerate(files) if file.size)
    return Plan(files, tuple(Split(index, *split[1:]) for index, splits in each for split in splits))


def _cut(file: DataFile, target: int, searched: int | None) -> list[Split]:
    """A large file's splits, or none if it has to be read whole."""
    with Source(file) as source:
        try:
            found = identify(source)
            return found.reading.cut(source, target, searched) if found and not source.codec else []
        except Unreadable:
            return []  # the reader reports it, or skips it if told to
