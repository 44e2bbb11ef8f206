"""Turns the arguments of a `session.run` into a plan, and a step's values into its result."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import _FetchMapper

from yarn_bootstrap.training.callables import PLAIN, pack
from yarn_bootstrap.training.exchange.placement import Unsupported
from yarn_bootstrap.training.graph import leaves


def flatten(graph: tf.Graph, fetches: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What is fetched, and the function that gives its values the form of `fetches`."""
    flat = list(leaves(fetches))
    if all(isinstance(each, PLAIN) for each in flat):
        return flat, lambda values: pack(fetches, iter(values))
    with graph.as_default():
        mapper = _FetchMapper.for_fetch(fetches)
    return mapper.unique_fetches(), mapper.build_results


def fed_tensors(graph: tf.Graph, feeds: Mapping[Any, Any]) -> list[tf.Tensor]:
    if not all(isinstance(each, PLAIN) for each in feeds):
        raise Unsupported("it feeds a sparse or ragged tensor")
    return [graph.as_graph_element(each, allow_operation=False) for each in feeds]


def fed_values(tensors: list[tf.Tensor], feeds: Mapping[Any, Any]) -> dict[str, np.ndarray]:
    values = {}
    for tensor, value in zip(tensors, feeds.values(), strict=True):
        values[tensor.name] = array = np.asarray(value, tensor.dtype.as_numpy_dtype)
        if not tensor.shape.is_compatible_with(array.shape):
            raise ValueError(f"Cannot feed value of shape {array.shape} for {tensor.name}, which has {tensor.shape}")
    return values
