"""The session within a worker in which it computes its part of each step."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from yarn_bootstrap.training.exchange.plan import Plan, Stage


def as_array(value: Any) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, bytes) else None)


def open_session(graph: tf.Graph, given: tf.ConfigProto | None = None) -> tf.Session:
    config = tf.ConfigProto()
    config.MergeFrom(given or tf.ConfigProto())
    config.ClearField("cluster_def")
    config.ClearField("device_filters")
    config.allow_soft_placement = config.experimental.disable_thread_spinning = True
    if os.environ.get("TF_NUM_INTRAOP_THREADS") == "1" and not config.inter_op_parallelism_threads:
        config.inter_op_parallelism_threads = -1  # on the calling thread
    return tf.Session(graph=graph, config=config)


class WorkerSession:
    """The worker's own variables that steps use live here. `run_in_job` is the `run` of the job's session."""

    def __init__(self, graph: tf.Graph, config: tf.ConfigProto | None, run_in_job: Callable[..., Any]) -> None:
        self._session, self._run_in_job = open_session(graph, config), run_in_job
        self._lock = threading.RLock()
        self._filled: set[tf.Operation] = set()
        self.own: dict[tf.Operation, tf.Variable] = {}

    def provide(self, plan: Plan) -> None:
        with self._lock:
            self._copy_in(new := [each for each in plan.own if each.op not in self.own])
            self.own |= {each.op: each for each in new}
            self._session.run([op.name for op in plan.fillers if op not in self._filled])
            self._filled.update(plan.fillers)

    def _copy_in(self, variables: list[tf.Variable]) -> None:
        if variables:
            feeds = zip(
                (each.initializer.inputs[1].name for each in variables), self._run_in_job(variables), strict=True
            )
            self._session.run([each.initializer.name for each in variables], dict(feeds))

    @contextlib.contextmanager
    def lend(self, variables: list[tf.Variable]) -> Iterator[None]:
        """Meanwhile the job's session has the current values of these, and may change them."""
        with self._lock:
            values = self._session.run([each.graph.as_graph_element(each).name for each in variables])
            feeds = zip((each.initializer.inputs[1] for each in variables), values, strict=True)
            self._run_in_job([each.initializer for each in variables], dict(feeds))
            try:
                yield
            finally:
                self._copy_in(variables)

    def prepare(self, stage: Stage) -> Callable[..., dict[str, Any]]:
        """A function from a mapping that has the stage's feeds to its fetches. It also takes options and metadata."""
        call = self._session._make_callable_from_options(  # the public make_callable has no such short cut
            CallableOptions(feed=stage.feeds, fetch=stage.fetches, target=stage.targets)
        )

        def run(values: Mapping[str, Any], options: Any = None, metadata: Any = None) -> dict[str, Any]:
            with self._lock:
                if options and options.ByteSize():
                    feeds = {name: values[name] for name in stage.feeds}
                    found = self._session.run([stage.fetches, stage.targets], feeds, options, metadata)[0]
                else:
                    found = call(*[values[name] for name in stage.feeds])
            return dict(zip(stage.fetches, found, strict=True))

        return run

    def close(self) -> None:
        with self.lend(list(self.own.values())):
            self.own = {}
        self._session.close()
