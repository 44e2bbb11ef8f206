"""The model and the data that every side of `tables` has: four ids of one table, and a hidden layer."""

import numpy as np

BATCH, WIDTH, HIDDEN, RATE = 256, 16, 64, 0.1
IDS, RECORDS = 4, 1_024_000
FILLED_AT_ONCE = 200_000


def ids_of(numbers: np.ndarray) -> np.ndarray:
    """Distinct ones, all over the range of an int64."""
    return (numbers.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)).view(np.int64)


def records(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Every row is as likely as any other, so caches are of little help."""
    numbers = np.random.default_rng(0).integers(rows, size=(RECORDS, IDS))
    return ids_of(numbers), (numbers[:, 0] % 2).astype(np.float32)
