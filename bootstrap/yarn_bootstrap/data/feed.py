"""One worker's stream of batches: it pulls splits from the ledger, shuffles them, and says what has been trained on."""

import collections
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from yarn_bootstrap.cluster.ledger import Mark
from yarn_bootstrap.cluster.link import Link
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.reader import Chunk
from yarn_bootstrap.data.window import WINDOW_BYTES, Columns, OpenSplit, Window, concatenate

HAND = 32  # splits that a worker reads at once
ACKNOWLEDGE_SECONDS = 0.2

FEEDS: list["Feed"] = []  # this task's, in the order in which it made them, which is how the workers match theirs up


class Feed:
    """Call `take` for a batch and, once that has been trained on, `commit`. For one thread at a time."""

    def __init__(
        self,
        link: Link,
        number: int,
        read: Callable[[int, int], Iterator[Chunk]],
        batch_size: int,
        seed: int,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        self.batch_size = batch_size
        self.features: Mapping[str, Feature] = {}  # of the Dataset behind it
        self.rows_in_use = 0
        self.interrupted = False  # it ended because the run told it to
        # While this is set, a batch counts only after `release`. It sends the worker's steps to the ps, and calls that.
        self.push: Callable[[], None] | None = None
        self._link, self._number, self._read, self._window_bytes = link, number, read, window_bytes
        self._random = np.random.default_rng([seed, link.index])
        self._hand: collections.deque[OpenSplit] = collections.deque()
        self._windows: collections.deque[Window] = collections.deque()
        self._reader = ThreadPoolExecutor(1, "feed")
        self._coming: Future[Window | None] | None = None
        self._handed: collections.deque[int] = collections.deque()  # sizes of the batches that are not yet committed
        self._held = 0  # rows that are committed, and not yet released
        self._marks: dict[int, Mark | None] = {}
        self._acknowledged_at = 0.0
        self._began_at: float | None = None
        self._saw_records = self._exhausted = self._stopped = False
        self._stepped = False

    def take(self) -> Columns | None:
        """The next batch, or None at the end. Commit all earlier ones first.

        A batch is short only when nothing more is to be had for now.
        """
        while not self._is_over() and self._unhanded() < self.batch_size:
            began = time.monotonic()
            window, self._coming = (self._coming.result() if self._coming else self._read_window()), None
            self._link.state.input_seconds += time.monotonic() - began
            if window:
                self._windows.append(window)
                self._link.state.skipped += window.skipped
                self._settle(0)
            elif self._unhanded():
                break
            elif not self._await_others():
                return None
        if self._is_over():
            return None
        pieces, count = [], min(self.batch_size, self._unhanded())
        self._handed.append(count)
        for window in self._windows:
            if share := min(count, window.unhanded):
                pieces.append(window.hand_out(share))
                count -= share
        last = self._windows[-1]
        # New splits are leased late, so that no worker sits on work that an idle one could do.
        if not self._coming and self._unhanded() <= last.rows // (1 if self._hand else 2):
            self._coming = self._reader.submit(self._read_window)
        self._began_at = self._began_at or time.monotonic()
        return concatenate(pieces)

    def _unhanded(self) -> int:
        return sum(window.unhanded for window in self._windows)

    def _is_over(self) -> bool:
        self.interrupted |= self._link.orders.finish and not (self._stopped or self._exhausted)
        return self._stopped or self.interrupted

    def _await_others(self) -> bool:
        """A worker that is lost gives its splits back, so the rest stay until all is done. The supervisor bounds it."""
        if self._held and self.push:
            self.push()  # they may be waiting for these very rows
        elif self._marks:
            self._acknowledge()
        elif not self._exhausted:
            began = time.monotonic()
            self._link.ask("set_idle")
            time.sleep(0.05)
            self._link.state.peer_seconds += time.monotonic() - began
        return not self._exhausted

    def _read_window(self) -> Window | None:
        if not self._hand:
            leases = self._link.ask("take", self._number, HAND, self._saw_records)
            self._exhausted = leases is None
            for ticket, split, start, trained in leases or ():
                self._hand.append(OpenSplit(ticket, self._read(split, start), start, int(trained, 16)))
        if not self._hand:
            return None
        window = Window(self._hand, self._random, self._window_bytes)
        self._saw_records |= window.rows > 0
        return window

    def use(self) -> None:
        """The oldest uncommitted batch goes to the job now. It asks only when it is done with the one before."""
        self.rows_in_use, self._stepped = self._handed[0], False

    def stepped(self) -> None:
        self._stepped = True

    def commit(self) -> None:
        """The batch in use, if there is one, has been trained on."""
        if self.rows_in_use:
            self._held, self.rows_in_use = self._held + self._handed.popleft(), 0
        if not self.push:
            self.release()

    def release(self) -> None:
        """The ps has what was learned from every committed batch."""
        if self._held:
            count, self._held = self._held, 0
            self._link.state.examples += count
            self._link.state.seconds = time.monotonic() - (self._began_at or 0)
            self._settle(count)

    def _settle(self, count: int) -> None:
        while self._windows:
            count -= self._windows[0].count_trained(count)
            if self._windows[0].untrained:
                break
            self._marks.update(self._windows.popleft().marks())
        if time.monotonic() - self._acknowledged_at > ACKNOWLEDGE_SECONDS:
            self._acknowledge()

    def _acknowledge(self) -> None:
        marks = self._marks | (self._windows[0].marks() if self._windows else {})
        self._link.ask("acknowledge", self._number, list(marks.items()), self._saw_records)
        self._marks, self._acknowledged_at = {}, time.monotonic()

    def stop(self) -> None:
        """Hand out nothing more."""
        self._stopped = True

    def close(self) -> None:
        """Say what was trained on. Under our session, that is the batch in use only if a step has run since."""
        self.stop()
        self._reader.shutdown()  # or it could lease more after this worker has given its splits back
        state, seconds = self._link.state, self._link.state.seconds
        if self._stepped or not state.helper:
            self.commit()
        if seconds and not state.helper:
            state.seconds = seconds  # the job has gone on to save and evaluate since its last step
        self._acknowledge()
