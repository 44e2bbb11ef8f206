"""What comes of a trained Keras model: its metrics, the outputs to export, and a `.keras` file."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap import scratch, storage
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.job_flags import FLAGS
from yarn_bootstrap.keras_job import step
from yarn_bootstrap.keras_job.graph_bridge import GraphBridge, eagerly
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.evaluation import Evaluation
from yarn_bootstrap.training.input.dataset import Dataset


class Result(Evaluation):
    """Measures the session's model with Keras's own test step, and can then save the model that it measured last."""

    def __init__(self, bridge: GraphBridge, test: Dataset | None, prepare: step.Prepare, batch: step.Batch) -> None:
        self._bridge, self._data, self._features, self._step = bridge, test, step.specs_of(batch), 0
        self._test_step = tf.function(lambda batch: bridge.model.test_step(prepare(batch)))
        self._traces: dict[int, Callable[..., Any]] = {}
        if test is not None:
            with eagerly():
                self._traced_for(FLAGS.batch_size)  # so that a metric that does not fit fails before training

    def _traced_for(self, rows: int) -> Callable[..., Any]:
        """Keras weighs each output's loss by the size of its batch only if it knows that size when it traces."""
        if rows not in self._traces:
            specs = {name: tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) for name, spec in self._features.items()}
            self._traces[rows] = self._test_step.get_concrete_function(specs)
        return self._traces[rows]

    def run(self, session: tf.Session) -> dict[str, float]:
        self._step = self._bridge.pull(session)
        with eagerly():
            return {} if self._data is None else self._measure(self._data)

    def _measure(self, data: Dataset) -> dict[str, float]:
        self._bridge.model.reset_metrics()
        logs = None
        for columns in data.scan(FLAGS.batch_size):
            if missing := self._features.keys() - columns.keys():
                raise DataError(f"the test data has no feature named {', '.join(sorted(missing))}")
            batch = {name: tf.constant(columns[name], spec.dtype) for name, spec in self._features.items()}
            logs = self._traced_for(len(next(iter(columns.values()))))(batch)
        if logs is None:
            raise DataError("the test data holds no usable record")
        metrics = {}
        for name in sorted(logs, key=lambda name: name != "loss"):  # early stopping judges by the first
            value = logs[name].numpy()
            for at, number in enumerate(np.ravel(value)):
                metrics[f"test_{name}_{at}" if np.size(value) > 1 else f"test_{name}"] = float(number)
        return metrics

    def save(self, task: TaskContext, folder: str) -> str:
        uri = storage.join(folder, f"model-{self._step}.keras")
        with scratch.folder() as temporary, eagerly():
            self._bridge.model.save(f"{temporary}/model.keras")
            task.fencing.confirm()
            storage.upload(f"{temporary}/model.keras", uri, overwrite=True)
        return uri


def outputs(bridge: GraphBridge, prepare: step.Prepare, batch: step.Batch) -> dict[str, tf.Tensor]:
    """One output is named `output`. Several keep their keys, or take their layers' names, or else are numbered."""
    predicted = bridge.call(lambda batch: step.call(bridge.model, prepare(batch)[0], False), batch, effects=False)
    if isinstance(predicted, Mapping):
        return {"_".join(map(str, path)): tensor for path, tensor in keras.tree.flatten_with_path(dict(predicted))}
    tensors = tf.nest.flatten(predicted)
    if len(tensors) == 1:
        return {"output": tensors[0]}
    names = getattr(bridge.model, "output_names", None) or ()
    if len(set(names)) != len(tensors):
        names = [f"output_{at}" for at in range(len(tensors))]
    return dict(zip(names, tensors, strict=True))
