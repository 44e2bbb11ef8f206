"""Turns a split of a file in any format into blocks of records."""

import heapq
from collections.abc import Callable, Generator, Iterator, Sequence

from yarn_bootstrap.data.blocks import (
    Block,
    Damage,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
)
from yarn_bootstrap.data.files import DataFile, Split
from yarn_bootstrap.data.formats import table
from yarn_bootstrap.data.formats.source import Source

FILES_TRIED = 20


class Scanner:
    """Reads the `wanted` features as they are stored. Several threads may scan at once.

    If bad records are to be skipped, give the data's `files`: they tell how many records an unreadable one held.
    Without `wanted`, a format that can pass over columns reads only `columns`.
    """

    def __init__(
        self,
        options: ReadOptions,
        wanted: Wanted = None,
        files: Sequence[DataFile] = (),
        columns: Sequence[str] | None = None,
    ) -> None:
        self._columns = columns
        self._options, self._wanted, self._files = options, wanted, files
        self._density: float | None = None  # records to a byte
        self._scans: dict[str, table.Scan] = {}

    def scan(
        self, file: DataFile, split: Split | None = None, on_read: Callable[[int], None] | None = None
    ) -> Generator[Block | Damage, None, None]:
        """The blocks of a split, or of the whole file. `on_read` is told how far into the file each one is."""
        if file.size:
            with Source(file) as source:
                source.columns = self._columns
                for block in self._blocks(source, split or Split(0, 0, file.size, 0)):
                    if on_read:
                        on_read(source.tell())
                    yield block

    def _blocks(self, source: Source, split: Split) -> Iterator[Block | Damage]:
        try:
            if (found := table.identify(source)) and not (split.start and source.codec):
                if found.name not in self._scans:
                    self._scans[found.name] = found.reading.scanner(self._options, self._wanted)
                yield from self._scans[found.name](source, split)
        except Unreadable as error:
            cause = source.blame(error)
            if not split.start:  # so that a file which cannot even be opened counts once
                yield Damage(Place(), cause, estimate=self._records_in(source.file))

    def _records_in(self, unreadable: DataFile) -> int:
        """By a sound file that is about as large, and so costs no more to read."""
        if self._density is None:
            others = (file for file in self._files if file.size and file != unreadable)
            alike = heapq.nsmallest(FILES_TRIED, others, key=lambda file: abs(file.size - unreadable.size))
            plain = Scanner(self._options, self._wanted)
            densities = (sum(b.rows for b in plain.scan(file) if isinstance(b, Block)) / file.size for file in alike)
            self._density = next(filter(None, densities), 0.0)
        return round(self._density * unreadable.size)
