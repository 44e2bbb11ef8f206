"""Who holds which split, and which records have been trained on. Pure logic.

Every split of every epoch has a ticket: its place in one long sequence. Tickets are handed out in order, so the
position is a cursor and the few tickets before it that are still open.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from yarn_bootstrap.errors import DataError

HANDS_PER_WORKER = 4  # in an epoch, at least; so that a fast worker can take more than a slow one


class Mark(NamedTuple):
    """How much of a split is done: its first `start` records, and of the good ones after those, a set."""

    start: int = 0
    trained: str = "0"  # in hexadecimal; bit i stands for the i-th


class Lease(NamedTuple):
    ticket: int
    split: int
    start: int
    trained: str


@functools.lru_cache(maxsize=4)
def split_order(splits: int, seed: int, epoch: int) -> list[int]:
    """Part of the checkpoint format, so it rests on a hash, and not on a generator that Python may change."""
    return sorted(range(splits), key=lambda split: hashlib.blake2b(f"{seed}/{epoch}/{split}".encode()).digest())


class Ledger:
    def __init__(self, fingerprint: str, splits: int, epochs: int | None, seed: int) -> None:
        self.fingerprint, self._splits, self._seed = fingerprint, splits, seed
        self._end = math.inf if epochs is None else epochs * splits
        self._cursor = 0
        self._open: dict[int, Mark] = {}
        self._holders: dict[int, int] = {}
        self._has_records = False

    def take(self, holder: int, wanted: int, workers: int) -> list[Lease]:
        """Lease up to `wanted` splits, those that were given back first."""
        if not self._has_records and self._cursor - len(self._open) >= min(self._end, 2 * self._splits):
            raise DataError("the training data holds no usable record")
        count = min(wanted, math.ceil(self._splits / (HANDS_PER_WORKER * workers)))
        tickets = sorted(t for t in self._open if t not in self._holders and t < self._end)[:count]
        while len(tickets) < count and self._cursor < self._end:
            self._open[self._cursor] = Mark()
            tickets.append(self._cursor)
            self._cursor += 1
        self._holders.update(dict.fromkeys(tickets, holder))
        return [Lease(ticket, self._split_of(ticket), *self._open[ticket]) for ticket in tickets]

    def _split_of(self, ticket: int) -> int:
        epoch, place = divmod(ticket, self._splits)
        return split_order(self._splits, self._seed, epoch)[place]

    def saw_records(self) -> None:
        self._has_records = True

    def acknowledge(self, holder: int, marks: Iterable[tuple[int, Mark | None]]) -> None:
        """Note progress; None closes a ticket. A holder that has lost a lease is not heard."""
        for ticket, mark in marks:
            if self._holders.get(ticket) != holder:
                continue
            if mark is None:
                del self._open[ticket], self._holders[ticket]
            else:
                self._open[ticket] = Mark(*mark)

    def release(self, holder: int) -> None:
        """Put a holder's splits back in the queue, as far as they were acknowledged."""
        self._holders = {ticket: held_by for ticket, held_by in self._holders.items() if held_by != holder}

    @property
    def finished(self) -> bool:
        return self._cursor >= self._end and not any(ticket < self._end for ticket in self._open)

    @property
    def fraction(self) -> float | None:
        return None if self._end == math.inf else min(1, (self._cursor - len(self._open)) / self._end)

    def position(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        tickets = {str(ticket): list(mark) for ticket, mark in self._open.items()}
        return {"fingerprint": self.fingerprint, "seed": self._seed, "cursor": self._cursor, "open": tickets}

    def restore(self, position: Mapping[str, Any]) -> None:
        self._seed, self._cursor = position["seed"], position["cursor"]
        self._open = {int(ticket): Mark(*mark) for ticket, mark in position["open"].items()}
        self._holders = {}
        self._has_records = self._cursor > 0
