"""Counts, moments, quantiles and vocabularies of a column, from parts that merge, in bounded memory."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data.features import BYTES
from yarn_bootstrap.errors import DataError, UsageError

MAX_DISTINCT = 1_000_000
MAX_DISTINCT_BYTES = 64 << 20
PENDING_VALUES, MOST_PENDING = 1 << 16, 128  # values, and batches of them, that wait for the next merge
# A summary of n points misplaces a value by 1/2n of the rank. Each value passes through at most two small ones, and a
# large one for each 8 million values that follow it in its part.
SMALL_SUMMARY, LARGE_SUMMARY, MOST_POINTS = 2048, 1 << 15, 1 << 18


@dataclass(frozen=True)
class Wanted:
    """What to keep beside counts and moments."""

    quantiles: bool = True
    vocabulary: bool = True


class ColumnStatistics:
    """What `Dataset.statistics` says of one column.

    `rows` counts the rows, `nulls` those with no value, and `count` the values, of which a row may have several.
    `not_finite` counts NaN and infinities, which are left out of the rest. `mean`, `variance`, `minimum` and `maximum`
    have the column's shape, less a length that varies. They are None for text, and where there is no value.
    """

    def __init__(self, name: str, wanted: Wanted) -> None:
        self.name, self._wanted = name, wanted
        self.rows = self.nulls = self.count = self.not_finite = 0
        self._moments: np.ndarray | None = None  # count, mean, sum of squared deviations, least and greatest
        self._numbers: list[np.ndarray] = []
        self._points: list[np.ndarray] = []  # of each summary, its values and their weights
        self._tokens: list[pa.Table] = []
        self._has_too_many = False

    def _moment(self, at: int) -> Any:
        return None if self._moments is None or not self._moments[0].any() else self._moments[at]

    @property
    def mean(self) -> Any:
        return self._moment(1)

    @property
    def variance(self) -> Any:
        return None if self.mean is None else self._moment(2) / np.maximum(self._moment(0), 1)

    @property
    def minimum(self) -> Any:
        return self._moment(3)

    @property
    def maximum(self) -> Any:
        return self._moment(4)

    def quantiles(self, shares: Sequence[float]) -> list[float]:
        """For each share from 0 to 1, a value of the column whose rank is within 0.001 of it."""
        if not self._points:
            raise DataError(f"the column {self.name!r} holds no finite number, so it has no quantiles")
        if not all(0 <= share <= 1 for share in shares):
            raise UsageError(f"a quantile is from 0 to 1, not {list(shares)}")
        return _at_ranks(np.concatenate(self._points, axis=1), np.asarray(shares, float)).tolist()

    @property
    def vocabulary(self) -> dict[Any, int]:
        """Each distinct text (as bytes) or whole number with its count, the most frequent first."""
        self.require_vocabulary()
        if not self._tokens and self.count:
            raise UsageError(f"the column {self.name!r} holds fractions, so it has no vocabulary")
        if not self._tokens:
            return {}
        table = self._tokens[0].sort_by([("counts", "descending"), ("values", "descending")])
        return dict(zip(table["values"].to_pylist(), table["counts"].to_pylist(), strict=True))

    def require_vocabulary(self) -> None:
        """Raises DataError if it has grown past its limits."""
        if self._has_too_many:
            raise DataError(
                f"the column {self.name!r} has too many distinct values for a vocabulary: more than {MAX_DISTINCT:,},"
                f" or {MAX_DISTINCT_BYTES >> 20} MiB of them.\n  Use keras.layers.Hashing for it, which needs none."
            )

    def add(self, values: np.ndarray, rows: int, nulls: int = 0) -> None:
        """The first axis of `values` runs over what those rows hold."""
        self.rows, self.nulls, self.count = self.rows + rows, self.nulls + nulls, self.count + values.size
        if values.size and values.dtype != BYTES:
            self._add_numbers(values.astype(np.float64))
        if values.size and values.dtype.kind != "f" and self._wanted.vocabulary:
            flat = pa.array(values.ravel(), pa.large_binary() if values.dtype == BYTES else None)
            flat = flat.cast(pa.int64()) if values.dtype.kind == "i" else flat
            self._add_tokens([pa.Table.from_struct_array(pc.value_counts(flat))])

    def _add_numbers(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        self.not_finite += int(finite.size - finite.sum())
        count = finite.sum(0)
        mean = values.sum(0, where=finite) / np.maximum(count, 1)
        spread = np.square(values - mean).sum(0, where=finite)
        ends = values.min(0, where=finite, initial=np.inf), values.max(0, where=finite, initial=-np.inf)
        self._add_moments(np.stack([count, mean, spread, *ends]))
        if self._wanted.quantiles:
            self._numbers.append(values[finite])
            if sum(map(len, self._numbers)) >= PENDING_VALUES:
                self._summarize()

    def _add_moments(self, new: np.ndarray) -> None:
        """Chan's formula, which loses nothing when the mean is far from 0."""
        if (old := self._moments) is not None:
            count, gap = old[0] + new[0], new[1] - old[1]
            share = new[0] / np.maximum(count, 1)
            spread = old[2] + new[2] + gap**2 * old[0] * share
            new = np.stack(
                [count, old[1] + gap * share, spread, np.minimum(old[3], new[3]), np.maximum(old[4], new[4])]
            )
        self._moments = new

    def _summarize(self) -> None:
        numbers, self._numbers = np.concatenate([np.empty(0), *self._numbers]), []
        if len(numbers):
            self._add_points([_summary(np.stack([numbers, np.ones(len(numbers))]), SMALL_SUMMARY)])

    def _add_points(self, points: list[np.ndarray]) -> None:
        self._points += points
        if sum(each.shape[1] for each in self._points) > MOST_POINTS:
            self._points = [_summary(np.concatenate(self._points, axis=1), LARGE_SUMMARY)]

    def _add_tokens(self, tables: list[pa.Table]) -> None:
        self._tokens += [] if self._has_too_many else tables
        merged, pending = self._tokens[:1], self._tokens[1:]
        is_due = sum(map(len, pending)) > max([PENDING_VALUES, *map(len, merged)]) or len(pending) > MOST_PENDING
        if is_due or sum(table.nbytes for table in pending) > MAX_DISTINCT_BYTES:
            self._merge_tokens()

    def _merge_tokens(self) -> None:
        if self._tokens:
            summed = pa.concat_tables(self._tokens).group_by("values", use_threads=False).aggregate([("counts", "sum")])
            table = pa.table({"values": summed["values"], "counts": summed["counts_sum"]})
            self._has_too_many |= len(table) > MAX_DISTINCT or table["values"].nbytes > MAX_DISTINCT_BYTES
            self._tokens = [] if self._has_too_many else [table]

    def merge(self, other: "ColumnStatistics", with_moments: bool = True) -> None:
        """Take in another part, as `load` gave it."""
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if other._moments is not None and with_moments:
            self._add_moments(other._moments)
        self._has_too_many |= other._has_too_many
        self._add_points(other._points)
        self._add_tokens(other._tokens)

    def joined(self, others: Sequence["ColumnStatistics"]) -> "ColumnStatistics":
        """The vocabulary and the quantiles of several columns' values together."""
        whole = ColumnStatistics(", ".join(each.name for each in (self, *others)), self._wanted)
        for each in (self, *others):
            whole.merge(each, with_moments=False)
        whole._merge_tokens()
        return whole

    def _arrays(self, points: int) -> dict[str, np.ndarray]:
        self._summarize()
        self._merge_tokens()
        arrays = {"counts": np.array([*(getattr(self, name) for name in _COUNTS), self._has_too_many], np.int64)}
        if self._moments is not None:
            arrays["moments"] = self._moments
        if self._points:
            arrays["points"] = _summary(np.concatenate(self._points, axis=1), points)
        if self._tokens:
            with pa.ipc.new_stream(sink := io.BytesIO(), self._tokens[0].schema) as writer:
                writer.write_table(self._tokens[0])
            arrays["tokens"] = np.frombuffer(sink.getvalue(), np.uint8)
        return arrays


_COUNTS = ("rows", "nulls", "count", "not_finite")


def _at_ranks(points: np.ndarray, shares: np.ndarray) -> np.ndarray:
    values, weights = points[:, pc.sort_indices(points[0]).to_numpy()]
    reached = weights.cumsum()
    return values[np.minimum(np.searchsorted(reached, shares * reached[-1]), len(values) - 1)]


def _summary(points: np.ndarray, size: int) -> np.ndarray:
    if points.shape[1] <= size:
        return points
    return np.stack([_at_ranks(points, (np.arange(size) + 0.5) / size), np.full(size, points[1].sum() / size)])


def dump(columns: Mapping[str, ColumnStatistics], about: Any, is_part: bool) -> bytes:
    """A NumPy archive. `about` is anything that JSON holds."""
    arrays = {"about": np.array(json.dumps([about, {key: each.name for key, each in columns.items()}]))}
    for number, column in enumerate(columns.values()):
        held = column._arrays(SMALL_SUMMARY if is_part else LARGE_SUMMARY)
        arrays |= {f"{number}/{kind}": array for kind, array in held.items()}
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    return file.getvalue()


def load(data: bytes) -> tuple[dict[str, ColumnStatistics], Any]:
    with np.load(io.BytesIO(data)) as arrays:
        about, names = json.loads(arrays["about"].item())
        columns = {key: ColumnStatistics(name, Wanted()) for key, name in names.items()}
        for number, column in enumerate(columns.values()):
            *counts, too_many = arrays[f"{number}/counts"].tolist()
            vars(column).update(zip(_COUNTS, counts, strict=True), _has_too_many=bool(too_many))
            column._moments, points, tokens = (arrays.get(f"{number}/{n}") for n in ("moments", "points", "tokens"))
            column._points = [] if points is None else [points]
            column._tokens = [] if tokens is None else [pa.ipc.open_stream(tokens.tobytes()).read_all()]
    return columns, about
