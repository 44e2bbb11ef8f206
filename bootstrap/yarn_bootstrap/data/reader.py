"""Reads the splits of a plan as chunks of NumPy columns, whatever the format."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yarn_bootstrap.data.blocks import Block, Cells, Damage, Decoded, ReadOptions
from yarn_bootstrap.data.coerce import fit
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.schema import describe, names_of, partition_cells, partition_features, sample
from yarn_bootstrap.data.splits import Plan
from yarn_bootstrap.errors import DataError, UsageError

SAMPLED_FILES = 3
MAX_WARNINGS = 20


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, np.ndarray]
    rows: int  # may be 0, if all were skipped
    end: int  # how many of the split's records are consumed after this chunk, skipped ones included
    skipped: int


class Reader:
    """Reads declared features, or those that the first records of a few files have.

    Making one reads those records, and raises DataError if the data has none. A bad record raises DataError too,
    unless `skip_bad` is set. With `columns`, no other is read, and a declared feature that is not among them has its
    default. Several threads may read at once.
    """

    def __init__(
        self,
        plan: Plan,
        features: Mapping[str, Feature] | None = None,
        *,
        skip_bad: bool = False,
        options: ReadOptions | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.plan = plan
        self.skip_bad, self._options = skip_bad, options or ReadOptions()
        self._warnings = itertools.count()
        partitions = partition_features(plan.files)
        if features is None:
            stored = sample(plan.files, Scanner(self._options), SAMPLED_FILES, skip_bad).features()
            features = {name: feature for name, feature in stored.items() if name not in partitions} | partitions
            wanted = features = _chosen(features, columns, "the data")
        elif not features or not all(isinstance(feature, Feature) for feature in features.values()):
            raise UsageError(f"features are declared as a dict of at least one name and its Feature, not {features!r}")
        else:
            wanted = _chosen(features, columns, "this job")
            if needed := [name for name, each in features.items() if name not in wanted and each.default is None]:
                raise UsageError(f"--columns leaves out {names_of(needed)}, for which this job has no default")
            sample(plan.files, Scanner(self._options, self._stored(wanted)), 1, skip_bad)
        self.features = dict(features)
        self.partition_columns = [name for name in features if name in partitions]
        self._wanted = wanted
        self._scanner = Scanner(self._options, self._stored(wanted), plan.files if skip_bad else ())

    def read(self, split: int, start: int = 0) -> Iterator[Chunk]:
        """The records of a split after its first `start`, always in the same order."""
        part = self.plan.splits[split]
        file, end = self.plan.files[part.file], 0
        with contextlib.closing(self._scanner.scan(file, part)) as blocks:
            for block in blocks:
                passed, end = max(0, start - end), end + block.rows
                if end <= start:
                    continue
                if isinstance(block, Damage):
                    self._reject(file, block)
                    yield Chunk(self._no_rows(), 0, end, block.records - passed)
                else:
                    yield self._chunk(file, block, passed, end)

    def _stored(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        """The features to look for inside the files: all but those that every file's folders give."""
        partitions = {file.partition for file in self.plan.files} or {()}
        given = set.intersection(*(set(dict(partition)) for partition in partitions))
        return {name: feature for name, feature in features.items() if name not in given}

    def _chunk(self, file: DataFile, block: Block, passed: int, end: int) -> Chunk:
        decoded = block.decode()
        for name, value in file.partition:
            if name in self._wanted:
                decoded.cells[name] = partition_cells(value, self._wanted[name], block.rows)
        columns = self._columns(decoded, block.rows)
        bad = sorted(row for row in decoded.bad if row >= passed)
        for row in bad[:MAX_WARNINGS]:
            self._reject(file, Damage(block.place(row), decoded.bad[row]))
        if bad or passed:
            keep = np.setdiff1d(np.arange(passed, block.rows), bad)
            columns = {name: column[keep] for name, column in columns.items()}
        return Chunk(columns, block.rows - passed - len(bad), end, len(bad))

    def _columns(self, decoded: Decoded, rows: int) -> dict[str, np.ndarray]:
        """One array a feature, with a row for every record. Adds the records that do not fit to the bad ones."""
        return {
            name: fit(name, feature, decoded.cells.get(name) or Cells.missing(rows), decoded.bad)
            for name, feature in self.features.items()
        }

    def _no_rows(self) -> dict[str, np.ndarray]:
        return {name: fit(name, feature, Cells.missing(0), {}) for name, feature in self.features.items()}

    def _reject(self, file: DataFile, damage: Damage) -> None:
        if not self.skip_bad:
            raise DataError(describe(file, damage) + self._what_it_has(file, damage))
        if (count := next(self._warnings)) < MAX_WARNINGS:
            last = " Further skips are only counted." if count == MAX_WARNINGS - 1 else ""
            logging.warning("skipping %s of %s. %s%s", damage.place, file.uri, damage.cause, last)

    def _what_it_has(self, file: DataFile, damage: Damage) -> str:
        if " is missing" not in damage.cause:
            return ""
        with contextlib.closing(Scanner(self._options).scan(file)) as blocks:
            block = next(blocks, None)
            names = [*block.decode().cells, *dict(file.partition)] if isinstance(block, Block) else []
        return f"\n  The file starts with these features: {names_of(names)}" if names else ""


def _chosen(features: Mapping[str, Feature], columns: Sequence[str] | None, owner: str) -> dict[str, Feature]:
    if unknown := [name for name in columns or () if name not in features]:
        raise UsageError(f"--columns names {names_of(unknown)}, but {owner} has only: {names_of(features)}")
    return {name: feature for name, feature in features.items() if not columns or name in columns}
