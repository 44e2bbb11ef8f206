"""The coordinator's calls."""

from typing import NamedTuple


class SplitProgress(NamedTuple):
    """How much of a split is done: its first `start` records, and of the good ones after those, a set."""

    start: int = 0
    trained: str = "0"  # in hexadecimal; bit i stands for the i-th


class Lease(NamedTuple):
    split_id: int
    split: int
    start: int
    trained: str
