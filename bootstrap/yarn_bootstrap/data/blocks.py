"""What every format gives the reader: runs of records that can be decoded, and stretches that cannot."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.errors import UsageError

BLOCK_ROWS = 1024
BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 256 << 20
MISSING = -1
UNEVEN = -1

Wanted = Mapping[str, Feature] | None  # None asks for all that the file has
Columns = dict[str, np.ndarray]


class Unreadable(Exception):
    """The bytes of a file make no sense from here on. The message is a sentence that gives the cause."""


@dataclass(frozen=True)
class ReadOptions:
    """What a file's content may leave open. All but `raw` are about CSV and Hive text."""

    raw: bool = False  # give each TFRecord's payload as the feature `record`, even if it is an Example
    header: bool | None = None
    column_names: tuple[str, ...] = ()  # for files with no header
    text_columns: tuple[str, ...] = ()  # columns that are text, however much they look like numbers
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n\0'):
            raise UsageError(f"the delimiter is one character, and no quote or line end, not {self.delimiter!r}")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"the decimal mark is '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise UsageError(f"there is no text encoding called {self.encoding!r}") from error


def read_options(settings: object) -> ReadOptions:
    """From the attributes of those names."""
    return ReadOptions(**{each.name: getattr(settings, each.name) for each in fields(ReadOptions)})


@dataclass(frozen=True)
class Place:
    """Where in its file a record starts. Records and lines count from 1, bytes from 0."""

    record: int | None = None
    offset: int = 0
    line: int | None = None
    note: str = ""  # how to read the offset

    def after(self, records: int) -> "Place":
        return replace(self, record=(self.record or 1) + records)

    def __str__(self) -> str:
        byte = (f"line {self.line:,}, " if self.line else "") + f"byte {self.offset:,}{self.note}"
        return f"record {self.record:,} ({byte})" if self.record else byte


@dataclass
class Cells:
    """One feature of a run of records, as it is stored."""

    values: np.ndarray  # those of all records, flat
    counts: np.ndarray  # how many each record has, or MISSING
    shape: tuple[int | None, ...] | None = None  # where the format says it: None leaves it to the counts
    widths: np.ndarray | None = None  # for lists of lists: each record's inner length, or UNEVEN, or 0 for no list
    guessed: bool = False  # the type was inferred from text
    nulls: np.ndarray | None = None  # True for each value that only stands in for a null within a list
    in_structs: bool = False  # it is a field of a list of structs, or the keys or values of a map
    were_whole: bool = False  # floats that are stored as integers too wide for NumPy

    @classmethod
    def scalars(cls, values: np.ndarray) -> "Cells":
        return cls(values, np.ones(len(values), np.int64))

    @classmethod
    def missing(cls, rows: int) -> "Cells":
        return cls(np.empty(0), np.full(rows, MISSING))

    def bounds(self) -> np.ndarray:
        """Record i has values[bounds[i] : bounds[i + 1]]."""
        return np.concatenate([[0], np.cumsum(np.maximum(self.counts, 0))])

    def rows_of(self, marked: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Each record that has a value marked True, with the first such value."""
        positions = np.flatnonzero(marked)
        rows, first = np.unique(np.searchsorted(self.bounds(), positions, side="right") - 1, return_index=True)
        return zip(rows.tolist(), self.values[positions[first]].tolist(), strict=True)


@dataclass
class Decoded:
    cells: dict[str, Cells]
    bad: dict[int, str] = field(default_factory=dict)  # a sentence for each bad record, by its row
    left_out: dict[str, str] = field(default_factory=dict)  # why a column cannot be a feature, by its name


@dataclass(frozen=True)
class Block:
    """A run of records. It is decoded only on demand, so that passing over it costs little."""

    rows: int
    decode: Callable[[], Decoded]
    place: Callable[[int], Place]
    payloads: list[bytes] | None = None  # of TFRecords
    table: Any = None  # of Parquet, ORC, Avro and tables, as an Arrow batch


@dataclass(frozen=True)
class Damage:
    """Records that cannot be read. Among a split's `rows`, a stretch that hides how many it held is one."""

    place: Place
    cause: str
    rows: int = 1
    estimate: int = 0  # of how many such a stretch held

    @property
    def records(self) -> int:
        return max(self.rows, self.estimate)


def block_bytes(columns: int) -> int:
    """Each column of a block has its fixed cost, so a wide table's blocks must not be of a few rows."""
    return min(max(BLOCK_BYTES, columns << 14), 64 * BLOCK_BYTES)


def spellings(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """The wanted name for each stored one that differs from it only in letter case, and has no rival."""
    lacking = {name.lower(): name for name in wanted if name not in stored}
    others = [name for name in stored if name.lower() in lacking and name not in wanted] if lacking else []
    counts = collections.Counter(map(str.lower, others))
    return {name: lacking[name.lower()] for name in others if counts[name.lower()] == 1}


def object_array(items: list) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))
