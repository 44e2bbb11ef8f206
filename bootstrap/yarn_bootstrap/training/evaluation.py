"""Measuring a model on a whole data set."""

from collections.abc import Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from yarn_bootstrap.data.dataset import Dataset
from yarn_bootstrap.errors import DataError, JobError

BATCH_SIZE = 1000


class Evaluation:
    """Averages each of `metrics`, a tensor with one value for each record, over all of `data`.

    The data is fed in place of `batch`, the dict of tensors that the model was built on. With no data it does nothing.
    """

    def __init__(self, data: Dataset | None, batch: Mapping[str, tf.Tensor], **metrics: tf.Tensor) -> None:
        self._data, self._batch, self._metrics = data, batch, metrics

    def run(self, session: tf.Session) -> dict[str, float]:
        if self._data is None:
            return {}
        sums, records = dict.fromkeys(self._metrics, 0.0), 0
        for columns in self._data.scan(BATCH_SIZE):
            rows = len(next(iter(columns.values())))
            if missing := self._batch.keys() - columns.keys():
                raise DataError(f"the test data has no feature named {', '.join(sorted(missing))}")
            values = session.run(self._metrics, {tensor: columns[name] for name, tensor in self._batch.items()})
            for name, value in values.items():
                if np.shape(value) not in ((), (rows,)):
                    raise JobError(f"the metric {name} has shape {np.shape(value)}, and not one value for each record")
                sums[name] += float(np.mean(value, dtype=np.float64)) * rows
            records += rows
        if not records:
            raise DataError("the test data holds no usable record")
        return {name: total / records for name, total in sums.items()}
