"""The base class of a job that trains a Keras model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import JobError
from yarn_bootstrap.job import YarnBootstrap
from yarn_bootstrap.job_flags import FLAGS, settings, training_flags
from yarn_bootstrap.keras_job import result, step, unsupported
from yarn_bootstrap.keras_job import warm_start as keras_warm_start
from yarn_bootstrap.keras_job.graph_bridge import GraphBridge, eagerly
from yarn_bootstrap.rundir import init_from
from yarn_bootstrap.task import context
from yarn_bootstrap.training import warm_start
from yarn_bootstrap.training.export import Export
from yarn_bootstrap.training.input.dataset import Dataset, open_data


class KerasJob(YarnBootstrap):
    """Subclass it, write `model` and `prepare`, and call `start()` under `if __name__ == "__main__"`.

    It takes the training flags. Call `training_flags` first to give them other defaults.
    """

    def model(self) -> keras.Model:
        """A compiled Keras 3 model. Each worker calls this once, eagerly; the chief's weights start the training."""
        raise JobError(f"{type(self).__name__} defines no `model`")

    def prepare(self, batch: Mapping[str, tf.Tensor]) -> tuple[Any, ...]:
        """(inputs, labels) or (inputs, labels, sample weights), made of the batch's features by TensorFlow's ops."""
        raise JobError(f"{type(self).__name__} defines no `prepare`")

    def data(self) -> tuple[Dataset, Dataset | None]:
        """The training data, and the test data if there is any."""
        return open_data()

    def start(self, unused_args: Sequence[str] | None = None) -> None:
        training_flags(batch_size=32, learning_rate=None)
        super().start(unused_args)

    def worker_do(self, server: Any, cluster_spec: tf.train.ClusterSpec, task_id: int) -> None:
        unsupported.check_backend()
        task = context.current()
        train, test = self.data()
        has_an_end = settings.epochs or settings.train_steps or settings.early_stop
        batch = train.shuffle_batch(FLAGS.batch_size, epochs=None if has_an_end else 1)
        with eagerly(), self.busy():
            keras.utils.set_random_seed(settings.seed)
            model = self._checked_model()
            step.build(model, self._prepared, batch)
            earlier = warm_start.source(task) if task_id == 0 else None
            if from_file := earlier and earlier.endswith(init_from.KERAS) and earlier:
                keras_warm_start.load(task, model, from_file)
            tf.set_random_seed(settings.seed + max(task_id, 0))  # for what draws from tf.random
        if from_file:
            tf.add_to_collection(warm_start.LOADED, from_file)
        bridge = GraphBridge(model, max(task_id, 0))
        loss, train_op = step.training_step(task, bridge, self._prepared, batch)
        outcome = result.Result(bridge, test, self._prepared, batch)
        export = Export(batch, **result.outputs(bridge, self._prepared, batch)) if settings.export_dir else None
        with self.session(server, loss=loss, evaluation=outcome, export=export) as session:
            while not session.should_stop():
                session.run(train_op)
        if task_id == 0:
            task.note(f"the Keras model is in {outcome.save(task, FLAGS.ckp_dir)}")

    def _graph(self) -> AbstractContextManager[object]:
        return tf.Graph().as_default()  # Keras needs TensorFlow 2's behaviour, so that stays on

    def _prepared(self, batch: step.Batch) -> tuple[Any, Any, Any]:
        data = self.prepare(dict(batch))
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            raise JobError("`prepare` must return a tuple: (inputs, labels) or (inputs, labels, sample weights)")
        return keras.utils.unpack_x_y_sample_weight(data)

    def _checked_model(self) -> keras.Model:
        model = self.model()
        unsupported.check_model(model, in_step=settings.update == "sync" or not context.current().has_ps)
        if FLAGS["learning_rate"].present:
            unsupported.set_learning_rate(model.optimizer, FLAGS.learning_rate)
        return model
