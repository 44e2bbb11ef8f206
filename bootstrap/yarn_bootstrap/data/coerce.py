"""Gives stored values the type and shape of a feature, and names each record where that fails."""

import itertools

import numpy as np

from yarn_bootstrap.data.blocks import UNEVEN, Cells, object_array
from yarn_bootstrap.data.features import BYTES, Feature

ADVICE = "Give it a default, as in open_data(defaults={{{!r}: ...}}), or skip bad records."


def fit(name: str, feature: Feature, cells: Cells, bad: dict[int, str], exact: bool = False) -> np.ndarray:
    """Give stored values a feature's type and shape. A record that does not fit is added to `bad`, and gets filler."""
    values, counts, size = cast(name, feature, cells, bad, exact), cells.counts, feature.size
    if cells.widths is not None:
        inner = feature.shape[1:] if len(feature.shape) > 1 or feature.variable else None
        wrong = cells.widths != Feature(feature.dtype, inner).size if inner is not None else cells.widths == UNEVEN
        for row in np.flatnonzero(wrong & (cells.widths != 0)).tolist():
            found = "differing lengths" if cells.widths[row] == UNEVEN else f"length {cells.widths[row]:,}"
            bad.setdefault(row, f"Feature {name!r} has inner lists of {found}, and its shape is {list(feature.shape)}.")
    if not feature.variable and (counts == size).all():
        return values.reshape(len(counts), *feature.fixed_shape)
    fits = (counts % size == 0) if feature.variable else (counts == size)
    for row in np.flatnonzero(~fits & (counts > 0)).tolist():
        found = f"{counts[row]:,} value{'s' if counts[row] > 1 else ''}"
        bad.setdefault(row, f"Feature {name!r} has {found}, which does not fit its shape {list(feature.shape)}.")
    if feature.variable:
        spans = zip(itertools.pairwise(cells.bounds().tolist()), fits.tolist(), strict=True)
        return object_array([values[a : b if ok else a].reshape(-1, *feature.fixed_shape) for (a, b), ok in spans])
    column = np.zeros((len(counts), *feature.fixed_shape), feature.dtype)
    column[fits] = values[np.repeat(fits, np.maximum(counts, 0))].reshape(-1, *feature.fixed_shape)
    if feature.default is not None:
        column[counts <= 0] = feature.filler()
    else:
        for row in np.flatnonzero(counts <= 0).tolist():
            bad.setdefault(row, f"Feature {name!r} is missing. {ADVICE.format(name)}")
    return column


def cast(name: str, feature: Feature, cells: Cells, bad: dict[int, str], exact: bool = False) -> np.ndarray:
    """With `exact` nobody has chosen the type, so an integer must not be rounded to a float."""
    values = _converted(name, feature, cells, bad, exact)
    if cells.nulls is not None and feature.default is None:
        for row, _ in cells.rows_of(cells.nulls):
            bad.setdefault(row, f"Feature {name!r} has a null inside its list. {ADVICE.format(name)}")
    elif cells.nulls is not None:
        within = np.arange(len(values)) - np.repeat(cells.bounds()[:-1], np.maximum(cells.counts, 0))
        values = np.where(cells.nulls, feature.filler().ravel()[within % feature.size], values)
    return values


def inexact(integers: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Which have changed. NumPy would compare them as floats."""
    with np.errstate(invalid="ignore"):
        return (floats.astype(integers.dtype) != integers) | (
            floats.astype(np.float64) >= np.iinfo(integers.dtype).max + 1.0
        )


def _converted(name: str, feature: Feature, cells: Cells, bad: dict[int, str], exact: bool) -> np.ndarray:
    values = cells.values
    if values.dtype == feature.dtype and not (exact and cells.were_whole):
        return values
    if BYTES in (values.dtype, feature.dtype):
        result, changed = (
            np.full(len(values), b"" if feature.dtype == BYTES else 0, feature.dtype),
            np.ones(len(values), bool),
        )
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(feature.dtype)
        changed = np.isinf(result) & ~np.isinf(values) if feature.dtype.kind == "f" else result != values
        if exact and feature.dtype.kind == "f" and values.dtype.kind in "iu":
            changed = inexact(values, result)
        elif exact and cells.were_whole:
            changed = (result != values) | (np.abs(values) >= 2**53)
    changed &= True if cells.nulls is None else ~cells.nulls
    for row, value in cells.rows_of(changed) if changed.any() else ():
        bad.setdefault(row, f"Feature {name!r} holds {value!r:.40}, which does not fit its type {feature.type_name}.")
    return result
