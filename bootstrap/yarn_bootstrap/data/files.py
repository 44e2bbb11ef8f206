"""A data file, and a part of one. Both are in the stored plan of splits."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Signature(NamedTuple):
    """A checksum of a few stretches of a file's listed bytes, each `width` long. With a width of 0 there is none."""

    width: int = 0
    checksum: int = 0


@dataclass(frozen=True)
class DataFile:
    uri: str
    size: int
    partition: tuple[tuple[str, str | None], ...] = ()  # (column, value), outermost folder first
    labels: "DataFile | None" = None  # for a file of IDX images, the file of their labels
    mtime: float = field(default=0.0, compare=False)
    signature: Signature | None = field(default=None, compare=False)  # with one, reading checks for changes


def sizes_of(files: Iterable[DataFile]) -> dict[str, int]:
    return {each.uri: each.size for file in files for each in (file, file.labels) if each}


class Split(NamedTuple):
    """A byte range of a file. It owns the records, row groups or stripes that start in it.

    Row group or stripe i of n is taken to start at i / n of the file, and all of a file that cannot be split at 0.
    """

    file: int  # an index into the plan's files
    start: int
    end: int
    first: int | None = None  # TFRecords or lines before `start`, if both ends are known to lie between records

    def share(self, count: int, size: int) -> range:
        """Which of a file's `count` row groups, stripes or rows are this split's."""
        return range(-(-self.start * count // size), -(-self.end * count // size))


def splits_at(starts: Sequence[int], size: int) -> list[Split]:
    return [Split(0, start, end) for start, end in itertools.pairwise([*starts, size])]


def even_splits(size: int, count: int) -> list[Split]:
    return splits_at([size * part // count for part in range(count)], size)
