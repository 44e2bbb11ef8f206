"""Distributed TensorFlow on Hadoop YARN.

Names are imported on first use, so that the command loads neither TensorFlow nor our flags.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yarn_bootstrap.data.blocks import ReadOptions
    from yarn_bootstrap.data.features import Feature
    from yarn_bootstrap.job import YarnBootstrap
    from yarn_bootstrap.job_flags import FLAGS, training_flags
    from yarn_bootstrap.keras_job.job import KerasJob
    from yarn_bootstrap.map_fun import start_map_fun
    from yarn_bootstrap.training.evaluation import Auc, Evaluation
    from yarn_bootstrap.training.export import Export
    from yarn_bootstrap.training.input.dataset import Dataset, open_data, open_mnist

__all__ = [
    "FLAGS",
    "Auc",
    "Dataset",
    "Evaluation",
    "Export",
    "Feature",
    "KerasJob",
    "ReadOptions",
    "YarnBootstrap",
    "open_data",
    "open_mnist",
    "start_map_fun",
    "training_flags",
]

_HOMES = {
    "FLAGS": "job_flags",
    "Auc": "training.evaluation",
    "Dataset": "training.input.dataset",
    "Evaluation": "training.evaluation",
    "Export": "training.export",
    "Feature": "data.features",
    "KerasJob": "keras_job.job",
    "ReadOptions": "data.blocks",
    "YarnBootstrap": "job",
    "open_data": "training.input.dataset",
    "open_mnist": "training.input.dataset",
    "start_map_fun": "map_fun",
    "training_flags": "job_flags",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}.task.tf_logging").hush()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
