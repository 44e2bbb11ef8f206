"""How the workers' arrays for one place of a synchronous update become one."""

from collections.abc import Sequence

import numpy as np

DENSE, ROWS, IDS = "dense", "rows", "ids"  # a gradient, and the two parts of a sparse one
SAME = "same"  # anything else, such as a learning rate: the first worker's counts


def combined(kind: str, arrays: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """It overwrites the arrays."""
    if kind == SAME or len(arrays) == 1:
        return arrays[0]
    if kind != IDS:
        for array, weight in zip(arrays, weights, strict=True):
            array *= array.dtype.type(weight)
    if kind != DENSE:
        return np.concatenate(arrays)
    for array in arrays[1:]:
        np.add(arrays[0], array, out=arrays[0])
    return arrays[0]
