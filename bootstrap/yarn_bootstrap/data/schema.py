"""Works out features from the records seen."""

import contextlib
import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from yarn_bootstrap.data.blocks import MISSING, UNEVEN, Block, Cells, Damage, Decoded, spellings
from yarn_bootstrap.data.features import BYTES, Feature
from yarn_bootstrap.data.files import DataFile, Partition
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.names import names_of

SAMPLED_BLOCKS = 2
_WHOLE = re.compile(r"[+-]?[0-9]{1,19}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[+-]?[0-9]{1,15}")


@dataclass
class _Seen:
    dtype: np.dtype | None = None
    hint: np.dtype = BYTES  # the type to assume if no value is seen
    guessed: bool = False
    present: int = 0
    counts: set[int] = field(default_factory=set)  # two are enough to know that they vary
    widths: set[int] = field(default_factory=set)
    shapes: set[tuple[int | None, ...] | None] = field(default_factory=set)
    listed: bool = False
    nested: bool = False
    in_structs: bool = False
    has_nulls: bool = False  # within its lists
    is_negative: bool = False

    def feature(self) -> Feature:
        dtype = self.hint if self.dtype is None else self.dtype
        count = min(self.counts) if len(self.counts) == 1 and min(self.counts) else None
        stated = next(iter(self.shapes)) if len(self.shapes) == 1 else None
        if self.nested:
            width = max(self.widths, default=1)
            if stated:
                return Feature(dtype, (None, width) if width > 1 else (None,))
            return Feature(dtype, (count and count // width, width))
        if self.in_structs:
            return Feature(dtype, (None,))
        if stated and count == math.prod(size or 1 for size in stated):
            return Feature(dtype, [size or 1 for size in stated])
        return Feature(dtype, () if count == 1 or not (self.counts or self.listed) else (count,))


class SchemaInference:
    """Collects types, shapes and missing values. The order of features is that in which they were first seen."""

    def __init__(self) -> None:
        self.records = 0
        self._seen: dict[str, _Seen] = {}
        self._left_out: dict[str, str] = {}
        self._first_uri = ""

    def take(self, file: DataFile, block: Block | Damage) -> list[Damage]:
        """Take in a block, and return its bad records, among them those that contradict the earlier ones."""
        if isinstance(block, Damage):
            return [block]
        decoded = block.decode()
        self._add(file.uri, decoded, block.rows)
        return [Damage(block.place(row), cause) for row, cause in sorted(decoded.bad.items())]

    def _add(self, uri: str, decoded: Decoded, rows: int) -> None:
        self._left_out |= decoded.left_out
        known = spellings(decoded.cells, self._seen)
        decoded.cells = {known.get(name, name): cells for name, cells in decoded.cells.items()}
        self._first_uri = self._first_uri if self._seen else uri
        if uri != self._first_uri and decoded.cells and self._seen.keys().isdisjoint(decoded.cells):
            cause = f"Its features ({names_of(decoded.cells)}) have nothing in common with those of {self._first_uri}."
            decoded.bad = dict.fromkeys(range(rows), cause) | decoded.bad
            return
        for name, cells in decoded.cells.items():
            self._refuse_other_type(name, cells, decoded.bad)
        good = np.ones(rows, bool)
        good[list(decoded.bad)] = False
        self.records += rows - len(decoded.bad)
        for name, cells in decoded.cells.items() if good.any() else ():
            self._note(self._seen.setdefault(name, _Seen()), cells, good)

    def _refuse_other_type(self, name: str, cells: Cells, bad: dict[int, str]) -> None:
        seen = self._seen.get(name)
        if seen is None or seen.dtype is None or (seen.guessed and cells.guessed):
            return
        if (seen.dtype == BYTES) != (cells.values.dtype == BYTES):
            found, others = ("numbers", "bytes") if seen.dtype == BYTES else ("bytes", "numbers")
            for row, _ in cells.rows_of(np.ones(len(cells.values), bool) if cells.nulls is None else ~cells.nulls):
                bad.setdefault(row, f"Feature {name!r} holds {found}, where other records hold {others}.")

    @staticmethod
    def _note(seen: _Seen, cells: Cells, good: np.ndarray) -> None:
        counts = cells.counts[good & (cells.counts != MISSING)]
        seen.hint = BYTES if cells.guessed else cells.values.dtype
        seen.in_structs |= cells.in_structs
        if not len(counts):
            seen.listed |= cells.shape is not None or cells.widths is not None
            return
        with_nulls = 0 if cells.nulls is None else sum(good[row] for row, _ in cells.rows_of(cells.nulls))
        seen.present, seen.has_nulls = seen.present + len(counts) - int(with_nulls), seen.has_nulls or bool(with_nulls)
        seen.shapes.add(cells.shape)
        low, high = int(counts.min()), int(counts.max())
        if len(seen.counts) < 2:
            seen.counts |= {low, high}
        if high and not (cells.nulls is not None and cells.nulls.all()):
            seen.is_negative = seen.is_negative or (cells.values.dtype.kind == "i" and cells.values.min() < 0)
            seen.dtype = _common(
                cells.values.dtype if seen.dtype is None else seen.dtype, cells.values.dtype, seen.is_negative
            )
            seen.guessed = cells.guessed
        if cells.widths is not None:
            seen.nested = True
            if len(seen.widths) < 2:
                seen.widths |= set(cells.widths[good].tolist()) - {0}

    def left_out(self) -> dict[str, str]:
        uneven = [name for name, seen in self._seen.items() if UNEVEN in seen.widths or len(seen.widths) > 1]
        return self._left_out | dict.fromkeys(uneven, "its inner lists differ in length")

    def features(self) -> dict[str, Feature]:
        """What was seen. Logs a warning for each column that cannot be a feature."""
        left_out = self.left_out()
        for name, why in left_out.items():
            logging.warning("column %r is left out: %s", name, why)
        return {name: seen.feature() for name, seen in self._seen.items() if name not in left_out}

    def in_structs(self, with_nulls: bool = False) -> list[str]:
        """The features that are fields of lists of structs, or parts of maps."""
        return [name for name, seen in self._seen.items() if seen.in_structs and (seen.has_nulls or not with_nulls)]

    def has_all(self, names: Collection[str]) -> bool:
        return all(name in self._seen for name in names)

    def missing(self, name: str) -> int:
        return self.records - self._seen[name].present


def _common(one: np.dtype, other: np.dtype, is_negative: bool) -> np.dtype:
    """For int64 with uint64, NumPy would choose float64, in which distinct ids become equal."""
    found = np.result_type(one, other)
    if found.kind == "f" and "f" not in (one.kind, other.kind):
        return np.dtype(np.int64 if is_negative else np.uint64)
    return found


def sample(files: Sequence[DataFile], scanner: Scanner, count: int, skip_bad: bool) -> SchemaInference:
    """Look at the start of the largest file in each of `count` stretches of the list.

    The largest of all goes first, so that a stray file sets no features. Damage waits until it is read.
    """
    inference = SchemaInference()
    stretches = [files[len(files) * part // count : len(files) * (part + 1) // count] for part in range(count)]
    ranked = [sorted(stretch, key=lambda file: -file.size) for stretch in stretches if stretch]
    damage: tuple[DataFile, Damage] | None = None
    for stretch in sorted(ranked, key=lambda stretch: -stretch[0].size):
        before = inference.records
        for file in stretch:
            with contextlib.closing(scanner.scan(file)) as blocks:
                for index, block in enumerate(blocks, 1):
                    if (found := inference.take(file, block)) and not damage:
                        damage = (file, found[0])
                    if index >= SAMPLED_BLOCKS and (inference.records > before or not skip_bad):
                        break
            if inference.records > before or (damage and not skip_bad):
                break
    if damage and not inference.records:
        raise DataError(describe(*damage))
    if not inference.records:
        where = files[0].uri + (f" or the {len(files) - 1:,} other files" if files[1:] else "") if files else "it"
        raise DataError(f"the data is empty: there are no records in {where}")
    return inference


def partition_features(files: Sequence[DataFile]) -> dict[str, Feature]:
    """The columns that folder names give: int64 or float64 if every value is such a number, or else bytes."""
    columns: dict[str, set[str]] = {}
    for partition in dict.fromkeys(file.partition for file in files):
        for name, value in spelled(partition, columns):
            columns.setdefault(name, set()).update([] if value is None else [value])
    return {name: Feature(_type_of(values)) for name, values in columns.items()}


def spelled(partition: Partition, names: Collection[str]) -> list[tuple[str, str | None]]:
    """With each column in the letter case that it has among `names`."""
    known = spellings(dict(partition), names)
    return [(known.get(name, name), value) for name, value in partition]


def _type_of(values: set[str]) -> str:
    if values and all(_WHOLE.fullmatch(value) and abs(int(value)) < 2**63 for value in values):
        return "int64"
    return "float64" if values and all(map(_DECIMAL.fullmatch, values)) else "bytes"


def partition_cells(value: str | None, feature: Feature, rows: int) -> Cells:
    if value is None:
        return Cells.missing(rows)
    single = np.array([value.encode(errors="surrogateescape")], object)
    if feature.dtype != BYTES:
        with contextlib.suppress(ValueError, OverflowError):  # as bytes, it is reported for not being a number
            single = np.array([int(value) if _WHOLE.fullmatch(value) else float(value)])
    return Cells.scalars(np.repeat(single, rows))


def describe(file: DataFile, damage: Damage) -> str:
    return (
        f"cannot read {file.uri}\n  At {damage.place}: {damage.cause}\n"
        f"  To list every damaged file: yarn-bootstrap data check {file.uri.rpartition('/')[0] or '.'}"
    )
