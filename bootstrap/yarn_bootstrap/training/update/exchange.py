"""`async` and `sync` in one call a step: the worker computes alone, then trades its gradients for fresh weights."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.ps.client import Client
from yarn_bootstrap.task import failure
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.callables import kind_of_run
from yarn_bootstrap.training.exchange import runs
from yarn_bootstrap.training.exchange.calls import Answer, Calls, Request
from yarn_bootstrap.training.exchange.nodes import value_name
from yarn_bootstrap.training.exchange.placement import Unsupported, size_of
from yarn_bootstrap.training.exchange.plan import LARGE_BYTES, Plan, input_name
from yarn_bootstrap.training.exchange.worker_graph import WorkerGraph
from yarn_bootstrap.training.exchange.worker_session import WorkerSession, as_array
from yarn_bootstrap.training.graph import leaves, ops_behind
from yarn_bootstrap.training.input.stream import Inputs
from yarn_bootstrap.training.update.rule import UpdateRule

KINDS_OF_RUN = 64  # that are remembered
# Weights that have lain unused for this long, and for so many times as long as a call takes, are fetched again.
STALE_SECONDS, STALE_CALLS = 0.05, 10
WORTH_A_NOTE = 3  # steps in a row that take TensorFlow's transport


class _Prepared(NamedTuple):
    plan: Plan
    names: list[str | None]  # of the fetched tensors; None for an op
    fed: list[tf.Tensor]
    batches: list[tuple[Any, list[tuple[str, str]]]]  # each input, with its columns and their placeholders
    find_ids: Callable[..., dict[str, Any]]
    compute: Callable[..., dict[str, Any]]


class Exchange(UpdateRule):
    """It takes the place of `rule`, whose ops stay in the graph for any run that has no plan."""

    is_timed = True

    def __init__(
        self, task: TaskContext, rule: UpdateRule, worker: WorkerGraph, base: Plan, clients: list[Client], config: Any
    ) -> None:
        super().__init__(task)
        self.push, self._rule, self._worker, self._base, self._config = rule.push, rule, worker, base, config
        self._ps = Calls(worker, clients)
        self._is_sync = bool(base.updates)
        self._sender = ThreadPoolExecutor(1, "exchange") if settings.overlap_steps and not worker.tables else None
        if settings.overlap_steps and worker.tables:
            task.note("--overlap_steps has no effect: a step needs the rows that the call before it brings")
        self._no_ids = {name: empty for table in worker.tables for name, empty in table.asked.items()}
        self.knows_step = not self._sender
        self._prepared: dict[tuple[Any, ...], tuple[_Prepared | str, Any]] = {}
        self._touched: dict[tuple[Any, ...], tuple[set[tf.Operation], Any]] = {}
        self._values: dict[str, np.ndarray] = {}  # the weights and rows of the last answer
        self._ahead: dict[str, Any] | None = None  # the first stage's feeds and results for the next batch
        self._pending: Future[Answer] | None = None
        self._round, self._unplanned = 0, 0
        self._runs_seen, self._waited, self._answered_at, self._call_seconds = -1, 0.0, 0.0, 0.0

    def build(self, step: tf.Variable, last_step: float) -> Any:
        self._step = value_name(step.op)
        return step

    def open(self, session: tf.Session, coord: tf.train.Coordinator, inputs: Inputs) -> None:
        super().open(session, coord, inputs)
        self._graph = session.graph
        self._session = WorkerSession(self._worker.build(session.graph), self._config, session.run)
        self._ps.share(self._base.shared)
        for each in inputs if self._sender else ():
            each.push = self.flush

    def run_step(self, fetches: Any, feeds: Any, options: Any, metadata: Any) -> Any:
        flat, result = runs.flatten(self._graph, fetches)
        with self._fenced():
            prepared = self._prepare(flat, feeds := feeds or {})
            if isinstance(prepared, str):
                return self._run_unplanned(prepared, fetches, feeds, options, metadata)
            self._unplanned, values = 0, self._step_values(prepared, feeds, options, metadata)
        return result([name and values[name][()] for name in prepared.names])

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.UnavailableError, tf.errors.AbortedError, ClusterError) as error:
            failure.halt(self._task, error)

    def _prepare(self, fetches: list[Any], feeds: Mapping[Any, Any]) -> _Prepared | str:
        """Or why there is no plan."""
        if (key := kind_of_run(fetches, feeds)) not in self._prepared:
            if len(self._prepared) >= KINDS_OF_RUN:
                self._prepared.clear()
                self._ps.forget()
            try:
                found: _Prepared | str = self._plan(fetches, feeds)
            except Unsupported as reason:
                found = str(reason)
            self._prepared[key] = found, (fetches, list(feeds))
        return self._prepared[key][0]

    def _plan(self, fetches: list[Any], feeds: Mapping[Any, Any]) -> _Prepared:
        elements, fed = list(map(self._graph.as_graph_element, fetches)), runs.fed_tensors(self._graph, feeds)
        plan = Plan(self._worker, elements, {tensor.name for tensor in fed})
        if large := [each for each in plan.shared if each.op not in self._ps.shared and size_of(each) > LARGE_BYTES]:
            raise Unsupported(f"it reads all of {large[0].op.name}, which training alone does not")
        self.flush()
        if self._ps.share(plan.shared):
            self._runs_seen = -1
        self._session.provide(plan)
        names = [each.name if isinstance(each, tf.Tensor) else None for each in elements]
        batches = [(queue, [(name, input_name(t)) for name, t in queue.tensors.items()]) for queue in plan.queues]
        find_ids = self._session.prepare(plan.ids) if self._worker.tables else lambda _: {}
        return _Prepared(plan, names, fed, batches, find_ids, self._session.prepare(plan.compute))

    def _step_values(self, prepared: _Prepared, feeds: Any, options: Any, metadata: Any) -> dict[str, Any]:
        plan, ahead = prepared.plan, self._ahead
        self._ahead, values = None, runs.fed_values(prepared.fed, feeds) | self._take_batches(prepared, feeds)
        if not (ahead and plan.looks_ahead and all(_is_same(values[name], ahead[name]) for name in plan.ids.feeds)):
            ahead = None  # another thread may have taken that batch
        has_rows = bool(ahead) or not self._worker.tables
        values |= ahead or _arrays(prepared.find_ids(values))
        is_stale = self._is_stale()
        if is_stale or not has_rows:
            self.flush()
            self._take(self._timed(self._ps.pull(only_rows=not is_stale), values), only_rows=not is_stale)
        values = self._values | values
        values |= _arrays(prepared.compute(values, options, metadata))
        if self._worker.tables:
            self._ahead = self._look_ahead(prepared) if plan.looks_ahead else None
            values |= {name: self._ahead[name] for name in self._no_ids} if self._ahead else self._no_ids
        if self._sender and not any(writes.outputs for writes in plan.sides.values()):
            self.flush()
            self._task.check_lease()
            self._pending = self._sender.submit(self._ps.make, self._ps.step(plan), values)
            self._answered_at = time.monotonic()
            return values
        self.flush()
        return values | self._call(self._ps.step(plan), values).values

    def _take_batches(self, prepared: _Prepared, feeds: Any) -> dict[str, np.ndarray]:
        values: dict[str, np.ndarray] = {}
        for queue, columns in prepared.batches:
            if (batch := queue.take()) is None:
                raise tf.errors.OutOfRangeError(None, None, "the input has ended")
            values |= {placeholder: batch[name] for name, placeholder in columns}
        if tensors := prepared.plan.own_inputs:
            state = self._task.state
            began = time.monotonic() - state.input_seconds - state.ps_seconds - state.peer_seconds
            found = self._calls.run(tensors, feeds)
            state.input_seconds = time.monotonic() - began - state.ps_seconds - state.peer_seconds
            values |= zip(map(input_name, tensors), map(as_array, found), strict=True)
        return values

    def _look_ahead(self, prepared: _Prepared) -> dict[str, Any] | None:
        """None if the next batch is not there yet. Also if it is faulty: that is for its own step to find."""
        values: dict[str, np.ndarray] = {}
        for queue, columns in prepared.batches:
            if (batch := queue.peek()) is None:
                return None
            values |= {placeholder: batch[name] for name, placeholder in columns}
        try:
            found = _arrays(prepared.find_ids(values))
        except tf.errors.InvalidArgumentError:
            return None
        fit = (table.has(found[table.ids]) for table in self._worker.tables)
        return {name: values[name] for name in prepared.plan.ids.feeds} | found if all(fit) else None

    def _is_stale(self) -> bool:
        """Whether the ps may have other weights than those of its last answer, beyond the other workers' steps."""
        task, state = self._task, self._task.state
        has_waited, has_run = state.peer_seconds != self._waited, task.session_runs != self._runs_seen
        if has_waited and self._is_sync:
            task.barrier.set_busy()
        self._runs_seen, self._waited = task.session_runs, state.peer_seconds
        is_old = time.monotonic() - self._answered_at > max(STALE_SECONDS, STALE_CALLS * self._call_seconds)
        return has_waited or has_run or (is_old and not self._is_sync)

    def _timed(self, requests: list[Request], values: Mapping[str, Any], more: Any = None) -> Answer:
        self._task.check_lease()
        began, state = time.monotonic(), self._task.state
        answer = self._ps.make(requests, values, more)
        self._answered_at = time.monotonic()
        waited = min(head.get("waited", 0) for head in answer.heads.values() if "waited" in head) if more else 0
        self._call_seconds = max(0, self._answered_at - began - waited)
        state.ps_seconds += self._call_seconds
        state.peer_seconds += waited
        self._waited += waited
        return answer

    def _call(self, requests: list[Request], values: Mapping[str, Any]) -> Answer:
        more = None
        if self._is_sync:
            examples = self._inputs[0].rows_in_use if self._inputs else 1
            more = {"worker": self._task.state.incarnation, "round": self._round, "examples": max(1, examples)}
        self._take(answer := self._timed(requests, values, more))
        self._task.state.dropped += any(head.get("counted") is False for head in answer.heads.values())
        return answer

    def _take(self, answer: Answer, only_rows: bool = False) -> None:
        self._values = self._values | answer.values if only_rows else answer.values
        if self._is_sync and not only_rows:
            self._round = answer.heads[min(self._base.updates)]["round"]

    def _run_unplanned(self, reason: str, fetches: Any, feeds: Any, options: Any, metadata: Any) -> Any:
        """Under `sync`, the gradients still go through the exchange, whose barrier the other workers are at."""
        if (unplanned := self._unplanned + 1) == WORTH_A_NOTE:
            self._task.note(f"some steps take TensorFlow's slower transport: {reason}")
        self._unplanned, self._ahead = unplanned, None
        senders = [*self._base.updates.values(), *self._base.pushes] if self._is_sync else []
        sent = {tensor.name: tensor for each in senders for tensor in each.inputs}
        feeds = {**feeds, **(self._rule.feeds or {})}
        self._task.check_lease()
        with self.other_run([fetches, sent], feeds):
            result, values = self._calls.run([fetches, sent], feeds, options, metadata)
        self._is_stale()
        values |= self._no_ids
        self._call(self._ps.step(self._base, with_sides=False) if self._is_sync else self._ps.pull(False), values)
        return result

    @contextlib.contextmanager
    def other_run(self, fetches: Any, feeds: Any) -> Iterator[None]:
        """Any thread may call it."""
        if pending := self._pending:
            wait([pending])  # bounded as any call is
        with (
            self._session.lend(used)
            if (used := self._own_variables(fetches, feeds or {}))
            else contextlib.nullcontext()
        ):
            yield

    def _own_variables(self, fetches: Any, feeds: Mapping[Any, Any]) -> list[tf.Variable]:
        if not (own := self._session.own):
            return []
        flat, known = list(leaves(fetches)), self._touched
        if (key := kind_of_run(flat, feeds)) not in known:
            known = self._touched = {} if len(known) >= KINDS_OF_RUN else known
            known[key] = ops_behind(self._graph, fetches, feeds), (flat, list(feeds))
        return [variable for op, variable in list(own.items()) if op in known[key][0]]

    def finish_step(self, session: tf.Session, step: int) -> int:
        return int(self._values[self._step]) + bool(self._pending)

    def flush(self) -> None:
        if pending := self._pending:
            began = time.monotonic()
            with self._fenced():
                self._pending, answer = None, pending.result()
            self._task.state.ps_seconds += time.monotonic() - began
            self._take(answer)
        for each in self._inputs if self._sender else ():
            each.release()

    def close(self) -> None:
        self.flush()
        for each in self._inputs:
            each.push = None
        self._session.close()
        self._ps.close()


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or np.array_equal(one, other)


def _arrays(values: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: as_array(value) for name, value in values.items()}
