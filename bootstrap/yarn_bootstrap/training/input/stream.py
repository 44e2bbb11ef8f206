"""One worker's stream of batches: it leases splits, shuffles them, and says what has been trained on."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from yarn_bootstrap.data.blocks import Columns
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.reader import Chunk
from yarn_bootstrap.protocol.coordinator import SplitProgress
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.input.shuffle_buffer import BUFFER_BYTES, OpenSplit, ShuffleBuffer, concatenate
from yarn_bootstrap.training.input.skip_counter import SkipCounter

SPLITS_AT_ONCE = 32  # splits that a worker reads at once
ACKNOWLEDGE_SECONDS = 0.2


class BatchStream:
    """Call `take` for a batch and, once that has been trained on, `commit`. Threads hold `lock` for that."""

    def __init__(
        self,
        task: TaskContext,
        number: int,
        read: Callable[[int, int], Iterator[Chunk]],
        batch_size: int,
        seed: int,
        buffer_bytes: int = BUFFER_BYTES,
    ) -> None:
        self.batch_size = batch_size
        self.features: Mapping[str, Feature] = {}  # of the Dataset behind it
        self.validation: Any = None  # the Dataset that goes with that one
        self.is_fed = False  # the job takes a batch before the step, and not within it
        self.lock = threading.Lock()
        self.before_acknowledging: Callable[[], None] = lambda: None
        self.skips: SkipCounter | None = None  # if bad records are skipped
        self.rows_in_use = 0
        self.interrupted = False  # it ended because the run told it to
        # While this is set, a batch counts only after `release`. It sends the worker's steps to the ps, and calls that.
        self.push: Callable[[], None] | None = None
        self._task, self._number, self._read, self._buffer_bytes = task, number, read, buffer_bytes
        self._random = np.random.default_rng([seed, task.index])
        self._leased: collections.deque[OpenSplit] = collections.deque()
        self._buffers: collections.deque[ShuffleBuffer] = collections.deque()
        self._reader = ThreadPoolExecutor(1, "reader")
        self._coming: Future[ShuffleBuffer | None] | None = None
        self._handed: collections.deque[int] = collections.deque()  # sizes of the batches that are not yet committed
        self._peeked: Columns | None = None
        self._held = 0  # rows that are committed, and not yet released
        self._progress: dict[int, SplitProgress | None] = {}
        self._acknowledged_at = 0.0
        self._began_at: float | None = None
        self._saw_records = self._exhausted = self._stopped = False
        self._stepped = False

    def take(self) -> Columns | None:
        """The next batch, or None at the end. Commit all earlier ones first.

        A batch is short only when nothing more is to be had for now.
        """
        self._fill()
        peeked, self._peeked = self._peeked, None
        return None if self._is_over() or not (peeked or self._unhanded()) else peeked or self._hand_out()

    def peek(self) -> Columns | None:
        """The batch that `take` will return, if it is whole without any wait."""
        if not self._peeked and not self._is_over() and self._unhanded() >= self.batch_size:
            self._peeked = self._hand_out()
        return self._peeked

    def await_batch(self) -> bool:
        """Before a step, so that it reads no weight until its batch is there. Returns whether it waited for others."""
        if self.is_fed or (self.rows_in_use and not self._stepped):
            return False
        with self.lock:
            waited = self._task.state.peer_seconds
            self.commit()
            self._fill()
        return self._task.state.peer_seconds > waited

    def _fill(self) -> None:
        while not (self._is_over() or self._peeked) and self._unhanded() < self.batch_size:
            began = time.monotonic()
            buffer, self._coming = (self._coming.result() if self._coming else self._read_buffer()), None
            self._task.state.input_seconds += time.monotonic() - began
            if buffer:
                self._buffers.append(buffer)
                self._task.state.skipped += buffer.skipped
                if self.skips:
                    self.skips.add(buffer.rows, buffer.skipped)
                self._settle(0)
            elif self._unhanded() or not self._await_others():
                break

    def _hand_out(self) -> Columns:
        pieces, count = [], min(self.batch_size, self._unhanded())
        self._handed.append(count)
        for buffer in self._buffers:
            if share := min(count, buffer.unhanded):
                pieces.append(buffer.hand_out(share))
                count -= share
        last = self._buffers[-1]
        # New splits are leased late, so that no worker sits on work that an idle one could do.
        if not self._coming and self._unhanded() <= last.rows // (1 if self._leased else 2):
            self._coming = self._reader.submit(self._read_buffer)
        self._began_at = self._began_at or time.monotonic()
        return concatenate(pieces)

    def _unhanded(self) -> int:
        return sum(buffer.unhanded for buffer in self._buffers)

    def _is_over(self) -> bool:
        self.interrupted |= self._task.desired.finish and not (self._stopped or self._exhausted)
        return self._stopped or self.interrupted

    def _await_others(self) -> bool:
        """A worker that is lost gives its splits back, so the rest stay until all is done. The supervisor bounds it."""
        if self._held and self.push:
            self.push()  # they may be waiting for these very rows
        elif self._progress:
            self._acknowledge()
        elif not self._exhausted:
            began = time.monotonic()
            self._task.barrier.set_idle()
            time.sleep(0.05)
            self._task.state.peer_seconds += time.monotonic() - began
        return not self._exhausted

    def _read_buffer(self) -> ShuffleBuffer | None:
        if not self._leased:
            leases = self._task.splits.take(self._number, SPLITS_AT_ONCE, self._saw_records)
            self._exhausted = leases is None
            for split_id, split, start, trained in leases or ():
                self._leased.append(OpenSplit(split_id, self._read(split, start), start, int(trained, 16)))
        if not self._leased:
            return None
        buffer = ShuffleBuffer(self._leased, self._random, self._buffer_bytes)
        self._saw_records |= buffer.rows > 0
        return buffer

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
            self._task.state.examples += count
            self._task.state.seconds = time.monotonic() - (self._began_at or 0)
            self._settle(count)

    def _settle(self, count: int) -> None:
        while self._buffers:
            count -= self._buffers[0].count_trained(count)
            if self._buffers[0].untrained:
                break
            self._progress.update(self._buffers.popleft().progress())
        if time.monotonic() - self._acknowledged_at > ACKNOWLEDGE_SECONDS:
            self._acknowledge()

    def _acknowledge(self, is_over: bool = False) -> None:
        self.before_acknowledging()
        if self.skips:  # first, so that no position has records that its counts lack
            self.skips.send(is_over)
        progress = self._progress | (self._buffers[0].progress() if self._buffers else {})
        self._task.splits.acknowledge(self._number, list(progress.items()), self._saw_records)
        self._progress, self._acknowledged_at = {}, time.monotonic()

    def stop(self) -> None:
        """Hand out nothing more."""
        self._stopped = True

    def close(self) -> None:
        """Say what was trained on. Under our session, that is the batch in use only if a step has run since."""
        self.stop()
        self._reader.shutdown()  # or it could lease more after this worker has given its splits back
        state, seconds = self._task.state, self._task.state.seconds
        if self._stepped or not state.managed_session:
            self.commit()
        if seconds and not state.managed_session:
            state.seconds = seconds  # the job has gone on to save and evaluate since its last step
        self._acknowledge(is_over=not self._task.desired.finish)


class Inputs(list[BatchStream]):
    """A task's streams, in the order in which it made them, which is how the workers match theirs up."""

    @property
    def interrupted(self) -> bool:
        return any(each.interrupted for each in self)

    def stop(self) -> None:
        for each in self:
            each.stop()

    def close(self) -> None:
        for each in self:
            each.close()


@functools.cache
def inputs_of(task: TaskContext) -> Inputs:
    """A job opens its inputs before its session, which then takes them over."""
    return Inputs()
