"""Keras's training step, cut in two where the gradients leave the worker."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import JobError
from yarn_bootstrap.keras_job import unsupported
from yarn_bootstrap.keras_job.graph_bridge import GraphBridge
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training import update

Batch = Mapping[str, tf.Tensor]
Prepare = Callable[[Batch], tuple[Any, Any, Any]]  # inputs, labels, sample weights or None


def specs_of(batch: Batch) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in batch.items()}


def build(model: keras.Model, prepare: Prepare, batch: Batch) -> None:
    """Make the weights and the optimizer's state, as the first step of `fit` would. Call it eagerly."""
    if not all(layer.built for layer in model._flatten_layers()):
        tf.function(lambda batch: call(model, prepare(batch)[0], True)).get_concrete_function(specs_of(batch))
    unsupported.check_built(model)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)


def training_step(
    task: TaskContext, bridge: GraphBridge, prepare: Prepare, batch: Batch
) -> tuple[tf.Tensor, tf.Operation]:
    """The loss and the training op."""
    model, optimizer, weights = bridge.model, bridge.model.optimizer, bridge.model.trainable_weights

    def differentiate(batch: Batch) -> tuple[tf.Tensor, list[Any]]:
        inputs, labels, sample_weights = prepare(batch)
        with tf.GradientTape() as tape:
            outputs = call(model, inputs, training=True)
            loss = model.compute_loss(inputs, labels, outputs, sample_weights, **_training(model.compute_loss, True))
            scaled = optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, weights)

    loss, gradients = bridge.call(differentiate, batch)
    if len(model.trainable_weights) != len(weights):
        unsupported.refuse("weights that a built layer makes later", "Make them in the layer's `build`.")
    trained = [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]
    if not trained:
        raise JobError("the loss depends on no trainable weight")
    _suit_to_ps(optimizer, bridge)

    def applied_once(applied: list[Any]) -> tf.Tensor:
        optimizer.apply(list(map(_shaped, applied, trained)), trained)
        return tf.constant(1, tf.int64)

    def apply(applied: list[Any]) -> tf.Operation:
        return tf.train.get_global_step().assign_add(bridge.call(applied_once, applied), read_value=False)

    present = [gradient for gradient in gradients if gradient is not None]
    return loss, update.train_op(task, present, list(map(bridge.copy_of, trained)), apply)


def call(model: keras.Model, inputs: Any, training: bool) -> Any:
    return model(inputs, **_training(model.call, training))


def _training(method: Any, training: bool) -> dict[str, bool]:
    return {"training": training} if "training" in inspect.signature(method).parameters else {}


def _shaped(gradient: Any, weight: keras.Variable) -> Any:
    """Keras's optimizers need a sparse gradient's full shape."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values, gradient.indices, tf.constant(weight.shape.as_list()))
    return gradient


def _suit_to_ps(optimizer: keras.Optimizer, bridge: GraphBridge) -> None:
    """Update each weight where it lives, so that its moments never travel, and count every worker's steps."""
    update_step = unsupported.inner(optimizer).update_step

    def update_in_place(gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        with tf.device(bridge.copy_of(variable).device):
            update_step(gradient, variable, learning_rate)

    unsupported.inner(optimizer).update_step = update_in_place
    for variable in optimizer.variables:
        if variable.name == "iteration":  # Keras reads it, adds and writes it back, which loses steps that overlap
            variable.assign_add = variable.value.assign_add
