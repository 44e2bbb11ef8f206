"""A slip in a job is an error of a few lines, with the job's own line."""

import keras
import pytest
import tensorflow as tf

from support.in_process import train, write_table
from yarn_bootstrap import KerasJob
from yarn_bootstrap.task import failure, hints

COLUMNS = {"age": "float64 []", "visits": "int64 []", "city": "bytes []"}


def misspelt(batch):
    return batch["vists"], batch["age"]


def of_two_types(batch):
    return tf.stack([batch["age"], batch["visits"]], 1), batch["age"]


def text_for_numbers(batch):
    return batch["city"][:, None], batch["age"]


def without_a_module(batch):
    __import__("featurs")


def relative_import(batch):
    exec("from . import features", {"__name__": "__main__"})


def at_a_breakpoint(batch):
    hints.refuse_breakpoint()


@pytest.mark.parametrize(
    ("prepare", "parts"),
    [
        (misspelt, ["no column 'vists'. Did you mean 'visits'?", 'batch["vists"]', "age, visits, city"]),
        (of_two_types, ["tf.stack(", "age (float64), visits (int64)", "tf.cast"]),
        (text_for_numbers, ["the column city is string where float32 is needed", "def text_for_numbers"]),
        (without_a_module, ["featurs", "--code"]),
        (relative_import, ["write `import features`"]),
        (at_a_breakpoint, ["no terminal", "yarn-bootstrap check"]),
    ],
)
def test_in_a_keras_job(tmp_path, prepare, parts):
    class Job(KerasJob):
        def model(self):
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

    (job := Job()).prepare = prepare
    with pytest.raises(Exception) as caught:
        train(job, tmp_path / "run", data_dir=write_table(tmp_path / "t", age=[1.0], visits=[2], city=["a"]))
    text = failure.describe(caught.value, COLUMNS)
    assert all(part in text for part in parts) and len(text.splitlines()) <= 9, text


@pytest.mark.parametrize(("slip", "part"), [(misspelt, "Did you mean 'visits'?"), (of_two_types, "tf.cast")])
def test_in_a_graph(slip, part):
    with tf.Graph().as_default(), pytest.raises((KeyError, TypeError)) as caught:
        slip({"age": tf.constant([1.0]), "visits": tf.constant([1])})
    text = failure.describe(caught.value, COLUMNS)
    assert part in text and f"in {slip.__name__}" in text and len(text.splitlines()) <= 9, text


def test_another_key_error_keeps_its_traceback():
    with pytest.raises(KeyError) as caught:
        {"a": 1}["vists"]
    assert "Traceback" in failure.describe(caught.value, COLUMNS)
