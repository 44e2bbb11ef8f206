"""Measures where the time of a worker's training loop goes."""

import collections
import re
import statistics
import time
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.protocol.messages import WORKER, TaskState
from yarn_bootstrap.training.input.adapters import READ_OP

TRACE_SECONDS = 5.0
_WAITS = re.compile(r" = (IteratorGetNext\w*|QueueDequeue\w*)\(")
_OUR_INPUT = re.compile(rf"input(_\d+)?/({READ_OP}$|shuffle_batch)")
_TRANSFERS = re.compile(r"RecvTensor| = _(Host)?(Recv|Send)\(")


class Timing:
    """The inputs and the update rules add their own waits to `state`. What is left of a step is computing, or the ps.

    On TensorFlow's transport only a trace tells those two apart, so a few steps are traced, and stand for the others.
    """

    def __init__(self, state: TaskState, uses_ps: bool, traces: bool = True) -> None:
        self._state, self._uses_ps, self._is_tracing = state, uses_ps and traces, traces
        level = tf.RunOptions.FULL_TRACE if uses_ps else tf.RunOptions.SOFTWARE_TRACE  # a server knows only the first
        self._trace = tf.RunOptions(trace_level=level)
        self._began_at: float | None = None
        self._steps = 0
        self._next_step, self._next_time = 1, 0.0
        self._traces: collections.deque[tuple[float, float, float]] = collections.deque(maxlen=9)
        self._computing = self._ps = self._input = (
            0.0  # seconds in a step; the last is for the job's own queues and iterators
        )

    def before_step(self) -> tf.RunOptions | None:
        """The options for this step's run."""
        self._step_began_at, self._waited = time.monotonic(), self._waits()
        is_due = self._steps >= self._next_step or self._step_began_at > self._next_time
        self._traced = self._is_tracing and self._steps > 0 and is_due
        return self._trace if self._traced else None

    def after_step(self, metadata: tf.RunMetadata) -> None:
        state, now = self._state, time.monotonic()
        self._steps += 1
        if self._began_at is None:  # the first step optimises the graph and fills the input, which is start-up
            self._began_at = now
            state.input_seconds = state.ps_seconds = state.peer_seconds = 0.0
            return
        rest = now - self._step_began_at - (self._waits() - self._waited)
        if self._traced:
            self._next_step, self._next_time = 2 * self._steps, now + TRACE_SECONDS
            computing, waiting = _read_trace(metadata.step_stats)
            waiting = max(0, waiting - (self._waits() - self._waited))
            self._traces.append((computing, max(0, rest - computing - waiting), waiting))
            self._computing, self._ps, self._input = (
                statistics.median(each) for each in zip(*self._traces, strict=True)
            )
        state.input_seconds += min(rest, self._input)
        if self._uses_ps:
            state.ps_seconds += min(self._ps, max(0, rest - self._input - self._computing))
        self.update()

    def update(self) -> None:
        if self._began_at is not None:
            self._state.loop_seconds = time.monotonic() - self._began_at

    def _waits(self) -> float:
        return self._state.input_seconds + self._state.ps_seconds + self._state.peer_seconds


def _read_trace(stats: Any) -> tuple[float, float]:
    """For how long the worker computed, and for how long it waited for input that is not a `shuffle_batch` of ours."""
    computing: list[tuple[int, int]] = []
    waiting: list[tuple[int, int]] = []
    for device in stats.dev_stats:
        for node in device.node_stats if re.match(rf"/job:({WORKER}|localhost)/", device.device) else ():
            span = node.all_start_micros, node.all_start_micros + node.all_end_rel_micros
            if _OUR_INPUT.search(node.node_name) or _TRANSFERS.search(node.node_name + node.timeline_label):
                continue
            (waiting if _WAITS.search(node.timeline_label) else computing).append(span)
    return _covered(computing) / 1e6, _covered(waiting) / 1e6


def _covered(spans: list[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total
