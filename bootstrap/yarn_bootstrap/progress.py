"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm

PLAIN_LINE_SECONDS = 5.0
_is_silent = contextvars.ContextVar("is_silent", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Nothing of this module prints meanwhile, on this thread."""
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


def say(line: str) -> None:
    """Print a line that stays, above any bar."""
    if not _is_silent.get():
        tqdm.write(line, file=sys.stderr)


class SayOnce:
    """Says each line only the first time that it is called with it."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, *lines: str) -> None:
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                say(line)


class Progress:
    """Shows how far one piece of work is. The unit "B" is shown as bytes."""

    def __init__(self, title: str, total: float | None = None, unit: str = "B") -> None:
        self._terminal = sys.stderr.isatty() and not _is_silent.get()
        self._printed_at = time.monotonic()
        self._printed = ""
        self._title, self._total, self._unit = title, total, unit
        self._done: float = 0
        self._detail = ""
        self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, disable=not self._terminal)
        self._started = time.monotonic()

    def update(self, done: float, detail: str = "", total: float | None = None) -> None:
        """Set the amount done so far."""
        self._done, self._detail, self._total = done, detail, total or self._total
        if time.monotonic() - self._printed_at >= (0.1 if self._terminal else PLAIN_LINE_SECONDS):
            self._show()

    def advance(self, amount: float) -> None:
        self.update(self._done + amount, self._detail)

    def _show(self) -> None:
        count = "{n_fmt}/{total_fmt}" if self._total else "{n_fmt}"
        line = tqdm.format_meter(
            min(self._done, self._total or self._done),
            self._total or 0,
            time.monotonic() - self._started,
            prefix=self._title,
            unit=self._unit,
            unit_scale=self._unit == "B",
            ascii=not self._terminal,
            postfix=self._detail,
            bar_format="{desc}: "
            + ("{percentage:3.0f}%|{bar:16}| " if self._total else "")
            + count
            + " {unit}{postfix}",
        )
        if self._terminal:
            self._bar.set_description_str(line)
        elif line != self._printed:
            say(line)
        self._printed, self._printed_at = line, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.leave = bool(self._done)
        if self._done:
            self._show()
        self._bar.close()
