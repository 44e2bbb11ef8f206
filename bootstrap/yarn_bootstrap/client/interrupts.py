"""Counts Ctrl-C and SIGTERM in place of raising, so that a client can end its run in good order."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Self


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self.is_immediate = False

    def __enter__(self) -> Self:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._before = {number: signal.signal(number, self._count) for number in numbers}
        return self

    def _count(self, *_: object) -> None:
        if self.is_immediate:
            raise KeyboardInterrupt
        self.count += 1

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """For work that has started nothing yet, and may just be dropped."""
        self.is_immediate = True
        try:
            yield
        finally:
            self.is_immediate = False

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
