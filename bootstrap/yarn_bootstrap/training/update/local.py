"""`--update local`: a worker takes several steps on its own copy of the variables, and then pushes what changed.

The job's graph stays as it is. Its training runs are turned to a session within the worker, on a copy of that graph.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.protocol.messages import PS, WORKER
from yarn_bootstrap.training.callables import LIMIT, Calls, kind_of_run
from yarn_bootstrap.training.exchange.nodes import unplaced
from yarn_bootstrap.training.exchange.recording import Apply, Gradient
from yarn_bootstrap.training.exchange.worker_session import as_array, open_session
from yarn_bootstrap.training.graph import leaves, ops_behind
from yarn_bootstrap.training.input import adapters
from yarn_bootstrap.training.input.stream import Inputs
from yarn_bootstrap.training.update.rule import Unsaved, UpdateRule

# The steps that pushes keep back grow with the square of the workers, so the default is BUDGET over that square.
STEP_BUDGET, LEAST_STEPS, MOST_STEPS = 256, 4, 64
PUSHES_TO_SPREAD = 2.5  # what a push keeps back arrives over this many pushes for each worker
TABLE_BYTES = 32 << 20  # of the variables with sparse gradients, which every push moves whole


class LocalSteps(UpdateRule):
    is_exclusive, calls_ps = True, False

    def train_op(self, gradients: Sequence[Gradient], variables: Sequence[tf.Variable], apply: Apply) -> tf.Operation:
        _refuse_large_tables([v for g, v in zip(gradients, variables, strict=True) if isinstance(g, tf.IndexedSlices)])
        self._weights = {variable.name for variable in variables}
        # How many steps all workers take for one of ours. Measured, so it follows `scale` and a slow worker.
        self._effective_workers = float(max(1, sum(map(bool, (self._task.cluster or {})[WORKER]))))
        self._used: dict[str, _Variable] = {}
        self._needs: dict[tuple[Any, ...], tuple[list[adapters.Queued], Any]] = {}
        self._taken = self._due = 0
        return apply(list(gradients))

    def build(self, step: tf.Variable, last_step: float) -> tf.Variable:
        self._last = last_step
        with tf.name_scope("local_steps"), tf.control_dependencies(None):
            every = [*tf.global_variables(), *tf.local_variables(), *tf.get_collection(Unsaved), step]
            self._variables = {each.op: _Variable(each, each.name in self._weights) for each in every}
            self._tables = tf.tables_initializer()
        self._step = self._used[step.name] = self._variables[step.op]
        return step

    def open(self, session: tf.Session, coord: tf.train.Coordinator, inputs: Inputs) -> None:
        self._remote, self._coord, self._inputs = session, coord, inputs
        self._queues: list[adapters.Queued] = session.graph.get_collection(adapters.Queued)
        self._runners = session.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
        fed = {tensor.op.name for queue in self._queues for tensor in queue.tensors.values()}
        self._session = open_session(_Copy(session.graph, fed))
        self._calls = Calls(self._session, self._session.run)
        self._session.run(self._tables)
        self._exchange()
        for each in self._inputs:
            each.push = self.flush
        steps = settings.local_steps or f"{LEAST_STEPS} to {MOST_STEPS}"
        self._task.note(
            f"--update local: each worker takes {steps} steps on its own between two pushes to the ps."
            " That changes the algorithm, so compare the result with that of --update async."
        )

    def run_step(self, fetches: Any, feeds: Mapping[Any, Any] | None, options: Any, metadata: Any) -> Any:
        feeds = dict(feeds or {})
        for queue in self._prepare(fetches, feeds):
            if (batch := queue.take()) is None:
                raise tf.errors.OutOfRangeError(None, None, "the input has ended")
            for name, tensor in queue.tensors.items():
                feeds.setdefault(tensor, batch[name])
        result = self._calls.run(fetches, feeds, options, metadata)
        self._taken += 1
        if self._taken >= self._due:
            self.flush()
        return result

    def _prepare(self, fetches: Any, feeds: Mapping[Any, Any]) -> list[adapters.Queued]:
        """Bring what a run of this kind needs into our session, and return the inputs that it takes a batch from."""
        key = kind_of_run(leaves(fetches), feeds)
        if key not in self._needs:
            if len(self._needs) > LIMIT:
                self._needs.clear()
            ops = ops_behind(self._remote.graph, fetches, feeds)
            if table := next((op for op in ops if op.type.startswith("Mutable")), None):
                raise UsageError(f"--update local cannot push what a step puts in {table.name}. Use --update async.")
            if new := [v for op, v in self._variables.items() if op in ops and v.name not in self._used]:
                self._used |= {variable.name: variable for variable in new}
                self._load(new, self._remote.run([variable.read for variable in new]))
            self._start_runners(ops)
            queues = [queue for queue in self._queues if any(tensor.op in ops for tensor in queue.tensors.values())]
            self._needs[key] = queues, (fetches, list(feeds))
        return self._needs[key][0]

    def _start_runners(self, ops: set[tf.Operation]) -> None:
        """Those of the job's own queues, and of the queues that these read from."""
        for runner in list(self._runners):
            if runner in self._runners and runner.queue.queue_ref.op in ops:
                self._runners.remove(runner)
                behind = ops_behind(self._remote.graph, list(runner.enqueue_ops))
                own = [v for op, v in self._variables.items() if op in behind and v.name not in self._used]
                self._load(own, self._remote.run([variable.read for variable in own]))  # a count of epochs
                runner.create_threads(self._session, self._coord, daemon=True, start=True)
                self._start_runners(behind)

    @contextlib.contextmanager
    def other_run(self, fetches: Any, feeds: Mapping[Any, Any] | None) -> Iterator[None]:
        """A run that does not train goes to the ps. If it initialises an iterator, our copy of that needs it too."""
        ops = [op for each in leaves(fetches) if isinstance(each, tf.Operation) for op in (each, *each.control_inputs)]
        if starts := [op for op in ops if op.type == "MakeIterator"]:
            self._session.run(starts, feeds)
        yield

    def flush(self) -> None:
        """Send the steps taken so far. Only then do their batches count as trained on."""
        if self._taken:
            began = time.monotonic()
            self._exchange()
            self._task.state.ps_seconds += time.monotonic() - began
        for each in self._inputs:
            each.release()

    def refresh(self) -> None:
        self.flush()
        self._exchange()

    def _exchange(self) -> None:
        used = list(self._used.values())
        feeds: dict[tf.Tensor, np.ndarray] = {}
        before = int(self._step.pulled) if self._taken else 0
        for variable, value in zip(used, self._calls.run([v.read for v in used]) if self._taken else (), strict=False):
            feeds |= variable.changes(value, self._effective_workers)
        self._load(used, self._remote.run([v.written if v.given in feeds else v.read for v in used], feeds))
        step = int(self._step.pulled)
        if self._taken:
            self._effective_workers += 0.2 * (max(1, (step - before) / self._taken) - self._effective_workers)
        due = settings.local_steps or min(MOST_STEPS, max(LEAST_STEPS, round(STEP_BUDGET / self._effective_workers**2)))
        # Near the last step the rounds get shorter, so that the workers together do not go far beyond it.
        self._taken, self._due = 0, math.ceil(min(due, (self._last - step) / (2 * self._effective_workers)))

    def _load(self, variables: list["_Variable"], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.pulled = as_array(value)
        if variables:
            self._calls.run([v.load for v in variables], {v.given: v.pulled for v in variables})

    def close(self) -> None:
        self.flush()
        for each in self._inputs:
            each.push = None


class _Variable:
    """One variable, and how the changes that several workers make to it at once are combined.

    - A whole number is a count, so the changes add up.
    - Other state, such as a moving average or an optimizer's moment, moves a share of the way to each worker's value.
    - For a weight, adding up overshoots wherever all workers have corrected the same error, and the mean wastes all but
      one worker's progress. So a push sends its share of the mean at once, and the rest little by little, which leaves
      later steps the time to take back what was too much.
    """

    def __init__(self, variable: tf.Variable, is_weight: bool) -> None:
        self.name, self._is_weight = variable.name, is_weight
        self.pulled = np.zeros(0)
        self._kept_back: np.ndarray | None = None
        self._changes = is_weight
        dtype, shared = variable.dtype.base_dtype, tf.DeviceSpec.from_string(variable.device).job == PS
        self._adds = shared and (is_weight or dtype in (tf.int32, tf.int64))
        self._blends = shared and dtype.is_floating and not is_weight
        with tf.device(variable.device):
            self.given, self._share = tf.placeholder(dtype, variable.shape), tf.placeholder(dtype, [])
            self.read, self.load = variable.read_value(), tf.group(variable.assign(self.given, read_value=False))
            change = self._share * (self.given - variable.read_value()) if self._blends else self.given
            write = variable.assign_add if self._adds or self._blends else variable.assign
            self.written = tf.convert_to_tensor(write(change, use_locking=True))

    def changes(self, value: Any, effective_workers: float) -> dict[tf.Tensor, np.ndarray]:
        """What to feed to `written`, now that our copy has this value. Nothing, if no step has ever changed it."""
        value = as_array(value)
        self._changes = self._changes or not np.array_equal(value, self.pulled)
        if not self._changes:
            return {}
        if not self._adds:
            return {self.given: value} | (
                {self._share: np.array(1 / effective_workers, value.dtype)} if self._blends else {}
            )
        change = np.asarray(value - self.pulled)
        if self._is_weight and (effective_workers > 1 or self._kept_back is not None):
            self._kept_back = change.copy() if self._kept_back is None else np.add(self._kept_back, change)
            change /= effective_workers
            change += (self._kept_back - change) / (PUSHES_TO_SPREAD * effective_workers)
            self._kept_back -= change
        return {self.given: change}


class _Copy(tf.Graph):
    """A graph's copy for one process, with placeholders for the ops named in `fed`. It takes the original's tensors."""

    def __init__(self, original: tf.Graph, fed: set[str]) -> None:
        super().__init__()
        self._original = original
        definition = original.as_graph_def(add_shapes=True)
        for node in definition.node:
            if node.name in fed:
                tensor = original.get_operation_by_name(node.name).outputs[0]
                node.CopyFrom(tf.NodeDef(name=node.name, op="Placeholder"))
                node.attr["dtype"].type = tensor.dtype.as_datatype_enum
                node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        for node in [*definition.node, *(node for each in definition.library.function for node in each.node_def)]:
            node.device = unplaced(node.device)
        with self.as_default():
            tf.import_graph_def(definition, name="")

    def as_graph_element(self, obj: Any, allow_tensor: bool = True, allow_operation: bool = True) -> Any:
        if getattr(obj, "graph", None) is not self:
            obj = self._original.as_graph_element(obj, allow_tensor, allow_operation).name
        return super().as_graph_element(obj, allow_tensor, allow_operation)


def _refuse_large_tables(tables: list[tf.Variable]) -> None:
    sizes = {table.op.name: (table.shape.num_elements() or 0) * table.dtype.size for table in tables}
    if sum(sizes.values()) > TABLE_BYTES:
        raise UsageError(
            f"--update local would move all {sum(sizes.values()) >> 20:,} MiB of this job's tables, such as"
            f" {max(sizes, key=sizes.__getitem__)}, in every push. Its limit is {TABLE_BYTES >> 20} MiB.\n"
            "  Use --update async, which moves only the rows that a step needs."
        )
