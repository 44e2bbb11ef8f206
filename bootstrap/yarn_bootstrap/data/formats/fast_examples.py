"""Decodes Examples with TensorFlow's parser, in a process that has imported TensorFlow anyway."""

import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from yarn_bootstrap.data.blocks import Cells, Decoded, object_array, spellings
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.formats import examples


class ExampleDecoder:
    """Gives the values that `examples.decode` gives, and leaves to it any block that TensorFlow objects to."""

    def __init__(self, wanted: Mapping[str, Feature]) -> None:
        self._wanted = wanted
        self._lock = threading.Lock()
        self._types: dict[str, np.dtype] = {}  # as stored, which the declared ones need not be
        self._parser: _Parser | None = None

    def __call__(self, payloads: list[bytes]) -> Decoded:
        if self._parser and (decoded := self._parser.parse(payloads)):
            return decoded
        decoded = examples.decode(payloads, self._wanted)
        if "tensorflow" in sys.modules and all(cells.widths is None for cells in decoded.cells.values()):
            self._learn(decoded)
        return decoded

    def _learn(self, decoded: Decoded) -> None:
        seen = {name: cells.values.dtype for name, cells in decoded.cells.items() if len(cells.values)}
        if not seen or any(dtype not in examples.KINDS.values() for dtype in seen.values()):
            return
        with self._lock:
            if not seen.keys() <= self._types.keys():
                self._types = self._types | seen
                self._parser = _Parser({name: self._types.get(name, np.dtype("int64")) for name in self._wanted})


class _Parser:
    def __init__(self, types: Mapping[str, np.dtype]) -> None:
        import tensorflow as tf

        self._names, self._refusal = list(types), tf.errors.InvalidArgumentError
        with tf.Graph().as_default() as graph:
            self._input = tf.compat.v1.placeholder(tf.string, [None])
            parsed = tf.raw_ops.ParseExampleV2(
                serialized=self._input,
                names=[],
                sparse_keys=[],
                dense_keys=[],
                ragged_keys=self._names,
                dense_defaults=[],
                num_sparse=0,
                sparse_types=[],
                ragged_value_types=[tf.as_dtype(dtype) for dtype in types.values()],
                ragged_split_types=[tf.int64] * len(types),
                dense_shapes=[],
            )
        self._outputs = [parsed.ragged_values, parsed.ragged_row_splits]
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        self._session: Any = tf.compat.v1.Session(graph=graph, config=config)

    def parse(self, payloads: list[bytes]) -> Decoded | None:
        try:
            values, bounds = self._session.run(self._outputs, {self._input: object_array(payloads)})
            counts = list(map(np.diff, bounds))
            # TensorFlow passes over feature lists, so what looks missing may be among them.
            if not all(map(np.all, counts)) and examples.Outline.FromString(b"".join(payloads)).feature_lists:
                return None
            if not all(map(np.any, counts)) and spellings(
                examples.Record.FromString(b"".join(payloads)).context.feature, self._names
            ):
                return None
        except (self._refusal, UnicodeDecodeError, DecodeError):  # the second, if its message quotes the payload
            return None
        return Decoded(dict(zip(self._names, map(Cells, values, counts), strict=True)))
