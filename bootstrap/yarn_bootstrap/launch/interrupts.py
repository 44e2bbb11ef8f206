"""Counts Ctrl-C and SIGTERM in place of raising, so that a launcher can end its run in good order."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Self


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self._immediate = False

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._count) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _count(self, *_: object) -> None:
        if self._immediate:
            raise KeyboardInterrupt
        self.count += 1

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """For work that has started nothing yet, and may just be dropped."""
        self._immediate = True
        try:
            yield
        finally:
            self._immediate = False

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
