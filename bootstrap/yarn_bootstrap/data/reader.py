"""Reads the splits of a plan as chunks of NumPy columns, whatever the format."""

import contextlib
import copy
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from yarn_bootstrap.data.blocks import MISSING, Block, Cells, Damage, Decoded, ReadOptions
from yarn_bootstrap.data.coerce import fit
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.holdout import Holdout
from yarn_bootstrap.data.schema import describe, partition_cells, partition_features, sample, spelled
from yarn_bootstrap.data.splits import Plan
from yarn_bootstrap.errors import DataError, UsageError
from yarn_bootstrap.names import names_of, nearest, require_columns

SAMPLED_FILES = 3
MAX_WARNINGS = 20


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, np.ndarray]
    rows: int  # may be 0, if all were skipped
    end: int  # how many of the split's records are consumed after this chunk, skipped ones included
    skipped: int
    nulls: dict[str, np.ndarray] = field(default_factory=dict)  # True for each row that lacks the value, if asked for


class Reader:
    """Reads declared features, or those that the first records of a few files have.

    Making one reads those records, and raises DataError if the data has none. A bad record raises DataError too,
    unless `skip_bad` is set. With `columns`, no other is read, and a declared feature that is not among them has its
    default. `defaults` adds to the features. `is_inferred` says that they are those of other data.
    Several threads may read at once.
    """

    def __init__(
        self,
        plan: Plan,
        features: Mapping[str, Feature] | None = None,
        *,
        skip_bad: bool = False,
        options: ReadOptions | None = None,
        columns: Sequence[str] | None = None,
        defaults: Mapping[str, Any] = {},
        is_inferred: bool = False,
    ) -> None:
        self.plan, self._is_inferred = plan, is_inferred or features is None
        self.unnamed: dict[str, Feature] = {}  # fields of lists of structs, and maps, which are read only if named
        self.skip_bad, self._options = skip_bad, options or ReadOptions()
        self.holdout: Holdout | None = None
        self._warnings, self._marks_nulls = itertools.count(), False
        partitions = partition_features(plan.files)
        if features is None:
            named, scanner = {*defaults, *(columns or ())}, Scanner(self._options)
            chosen = Scanner(self._options, columns=list(named)) if columns else scanner
            inference = sample(plan.files, chosen, SAMPLED_FILES, skip_bad)
            if columns and not inference.has_all(named - partitions.keys()):  # the error is to list what there is
                inference = sample(plan.files, scanner, SAMPLED_FILES, skip_bad)
            stored = inference.features()
            self.unnamed = {
                name: stored.pop(name) for name in inference.in_structs() if name in stored and name not in named
            }
            if self.unnamed and not columns:
                advice = "To read one, declare it, or name it in `defaults` or --columns"
                logging.warning(
                    "each of %s is left out: its values are in a map or a list of structs. %s",
                    names_of(self.unnamed),
                    advice,
                )
            folders = set(map(str.lower, partitions))
            features = {name: feature for name, feature in stored.items() if name.lower() not in folders} | partitions
            wanted = features = _chosen(_with_defaults(features, defaults, "the data"), columns, "the data")
        elif not features or not all(isinstance(feature, Feature) for feature in features.values()):
            raise UsageError(f"features are declared as a dict of at least one name and its Feature, not {features!r}")
        else:
            features = _with_defaults(features, defaults, "this job")
            wanted = _chosen(features, columns, "this job")
            if needed := [name for name, each in features.items() if name not in wanted and each.default is None]:
                raise UsageError(f"--columns leaves out {names_of(needed)}, for which this job has no default")
            sample(plan.files, Scanner(self._options, self._stored(wanted)), 1, skip_bad)
        self.features = dict(features)
        self.partition_columns = [
            name for name, _ in spelled([*dict.fromkeys(partitions).items()], features) if name in features
        ]
        self._want(wanted)

    def _want(self, wanted: Mapping[str, Feature]) -> None:
        self._wanted = dict(wanted)
        self._scanner = Scanner(self._options, self._stored(wanted), self.plan.files if self.skip_bad else ())

    @property
    def fingerprint(self) -> str:
        """Of the rows that it gives, in which a checkpoint has its position."""
        return self.plan.fingerprint + (f"/{self.holdout.fraction}/{self.holdout.column}" if self.holdout else "")

    def select(self, names: Collection[str], mark_nulls: bool = False) -> Self:
        """A reader of only these features. With `mark_nulls`, a missing value is no fault, and is in `Chunk.nulls`."""
        reader, key = copy.copy(self), self.holdout and self.holdout.column
        reader.features = {name: feature for name, feature in self.features.items() if name in names}
        reader._want({name: feature for name, feature in self._wanted.items() if name in names or name == key})
        if mark_nulls:
            blanks = {name: b"" if feature.dtype == BYTES else 0 for name, feature in reader.features.items()}
            reader.features, reader._marks_nulls = _with_defaults(reader.features, blanks, "the data"), True
        return reader

    def side(self, holdout: Holdout) -> Self:
        """A reader of those rows alone. The column that decides need not be among the features."""
        reader, name, known = copy.copy(self), holdout.column, self._wanted
        if name not in known:
            known = sample(self.plan.files, Scanner(self._options), SAMPLED_FILES, self.skip_bad).features()
            require_columns([name], known := known | partition_features(self.plan.files), "--split_by")
        if known[name].size > 1 or known[name].variable:
            raise UsageError(f"--split_by needs a column with one value in each row, and {name} is {known[name]}")
        reader.holdout = holdout
        reader._want(self._wanted | {name: known[name]})
        return reader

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
        given = set.intersection(*(set(dict(spelled(partition, features))) for partition in partitions))
        return {name: feature for name, feature in features.items() if name not in given}

    def _chunk(self, file: DataFile, block: Block, passed: int, end: int) -> Chunk:
        decoded = block.decode()
        for name, value in spelled(file.partition, self._wanted):
            if name in self._wanted:
                decoded.cells[name] = partition_cells(value, self._wanted[name], block.rows)
        columns, keep = self._columns(decoded, block.rows), np.arange(block.rows) >= passed
        cells = {name: decoded.cells.get(name) or Cells.missing(block.rows) for name in self._wanted}
        if self.holdout:
            name = self.holdout.column
            keep &= self.holdout.admits(fit(name, self._wanted[name], cells[name], decoded.bad).ravel())
        bad = sorted(row for row in decoded.bad if row >= passed)
        for row in bad[:MAX_WARNINGS]:
            self._reject(file, Damage(block.place(row), decoded.bad[row]))
        keep[bad] = False
        if not keep.all():
            columns = {name: column[keep] for name, column in columns.items()}
        nulls = {
            name: (cells[name].counts <= (MISSING if feature.variable else 0))[keep]
            for name, feature in (self.features.items() if self._marks_nulls else ())
            if name in cells
        }
        return Chunk(columns, int(keep.sum()), end, len(bad), nulls)

    def _columns(self, decoded: Decoded, rows: int) -> dict[str, np.ndarray]:
        """One array a feature, with a row for every record. Adds the records that do not fit to the bad ones."""
        return {
            name: fit(name, feature, decoded.cells.get(name) or Cells.missing(rows), decoded.bad, self._is_inferred)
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
        if not (missing := re.match(r"Feature '(.*)' is missing", damage.cause)):
            return ""
        with contextlib.closing(Scanner(self._options).scan(file)) as blocks:
            block = next(blocks, None)
            names = [*block.decode().cells, *dict(file.partition)] if isinstance(block, Block) else []
        hint = "" if missing[1] in names else nearest(missing[1], names)
        return f"\n  The file starts with these features: {names_of(names)}.{hint}" if names else ""


def _with_defaults(features: Mapping[str, Feature], defaults: Mapping[str, Any], owner: str) -> dict[str, Feature]:
    require_columns(defaults, features, "`defaults`", owner)
    return {n: Feature(each.dtype, each.shape, defaults[n]) if n in defaults else each for n, each in features.items()}


def _chosen(features: Mapping[str, Feature], columns: Sequence[str] | None, owner: str) -> dict[str, Feature]:
    require_columns(columns or (), features, "--columns", owner)
    return {name: feature for name, feature in features.items() if not columns or name in columns}
