"""`--init_from` with a .keras file."""

import warnings
import zipfile
from pathlib import Path

import keras
import numpy as np

from yarn_bootstrap import scratch, storage
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.job_flags import settings
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training import warm_start


def load(task: TaskContext, model: keras.Model, uri: str) -> None:
    """Call it eagerly, once the model and its optimizer are built.

    Keras names only the first layer that it cannot load. So all values are made NaN first, to see which stay.
    """
    own = {id(each): (each, each.numpy()) for each in (*model.weights, *model.optimizer.variables)}
    state = [each for each in model.optimizer.variables if each.name != "learning_rate"]
    wanted = {id(each): each for each in (*model.weights, *(state if settings.init_optimizer else ()))}
    floats = [each for each in wanted.values() if keras.backend.is_float_dtype(each.dtype) and np.prod(each.shape)]
    for each in floats:
        each.assign(np.full(each.shape, np.nan))
    with scratch.folder() as temporary, warnings.catch_warnings(action="ignore"):
        with storage.open_input(uri) as file:
            file.download(str(copy := Path(temporary, "model.keras")))
        try:
            model.load_weights(copy, skip_mismatch=True)
        except (zipfile.BadZipFile, OSError, KeyError, ValueError) as error:
            raise DataError(f"--init_from: Keras cannot read {uri}: {error}") from error
    lacking = [each for each in floats if np.isnan(each.numpy()).all()]
    for key in own.keys() - wanted.keys() | set(map(id, lacking)):
        own[key][0].assign(own[key][1])
    misfits = [f"{each.path} is missing, or is not {list(each.shape)} there" for each in lacking]
    warm_start.settle(task, uri, misfits, len(floats) - len(lacking))
