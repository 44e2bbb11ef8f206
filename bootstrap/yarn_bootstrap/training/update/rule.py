"""What the managed session asks of each way to update the variables."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.task import failure
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.callables import Calls
from yarn_bootstrap.training.exchange.recording import Apply, Gradient, Update
from yarn_bootstrap.training.input.stream import Inputs


class Unsaved:
    """The key of a collection: variables on the ps that the chief sets, and that are in no checkpoint."""


class UpdateRule:
    """As it stands, it applies the gradients and changes nothing in the graph. The methods are in the order of use."""

    is_exclusive = False  # it takes only one training op
    calls_ps = True  # in each step
    is_timed = False  # it adds each of its waits to the task's state, so no step need be traced
    knows_step = False  # `finish_step` returns the global step as it is after this one
    feeds: dict[tf.Tensor, Any] | None = None  # for each step
    push: tf.Operation | None = None  # if a step runs this, and no op that adds to the global step

    def __init__(self, task: TaskContext) -> None:
        self._task = task
        self.update = Update()  # empty unless the exchange can take this rule's place

    def train_op(self, gradients: Sequence[Gradient], variables: Sequence[tf.Variable], apply: Apply) -> tf.Operation:
        return apply(list(gradients))

    def build(self, step: tf.Variable, last_step: float) -> Any:
        """The last chance to change the graph. Returns what a step fetches to learn the global step."""
        return step

    def open(self, session: tf.Session, coord: tf.train.Coordinator, inputs: Inputs) -> None:
        """The variables have their values."""
        self._inputs, self._calls = inputs, Calls(session, session.run)

    def run_step(self, fetches: Any, feeds: Any, options: Any, metadata: Any) -> Any:
        """A prepared call goes around `Session.run`, and so is fenced here."""
        try:
            self._task.check_lease()
            return self._calls.run(fetches, feeds, options, metadata)
        except (tf.errors.UnavailableError, tf.errors.AbortedError, ClusterError) as error:
            failure.halt(self._task, error)

    def finish_step(self, session: tf.Session, step: int) -> int:
        return step

    def other_run(self, fetches: Any, feeds: Any) -> contextlib.AbstractContextManager[None]:
        """Meanwhile a run that does not train goes to the session."""
        return contextlib.nullcontext()

    def flush(self) -> None:
        """Make sure that the ps has every step so far."""

    def refresh(self) -> None:
        """The worker has waited for others, so what it holds of the variables is stale."""

    def close(self) -> None:
        """No step follows."""
