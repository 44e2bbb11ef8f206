"""Loads SavedModels in a process that has TensorFlow, and cannot import this project."""

import json
import subprocess
import sys

import tensorflow.compat.v1 as tf

_PROGRAM = """
import json, sys
sys.modules["yarn_bootstrap"] = sys.modules["yarn_jobs"] = None
import tensorflow as tf

folders, fed = json.load(sys.stdin)
models = [tf.saved_model.load(folder) for folder in folders]  # all at once, to show that they share nothing
results = []
for model in models:
    signature = model.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    outputs = signature(**{name: tf.constant(fed[name], spec.dtype) for name, spec in specs.items()})
    results.append({"inputs": sorted(specs), "outputs": {n: value.numpy().tolist() for n, value in outputs.items()}})
print(json.dumps(results))
"""


def serve(folders, fed):
    """For each model, the names of its `inputs`, and its `outputs` for the lists in `fed`."""
    request = json.dumps([list(map(str, folders)), fed])
    done = subprocess.run([sys.executable, "-c", _PROGRAM], input=request, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


FED = {"id": [0, 5, 9], "word": ["b", "?", "a"], "the/x y": [[1.0, 2.0], [3.0, 4.0], [-5.0, 6.0]]}


def queued_batch():
    queue = tf.FIFOQueue(9, [tf.int64, tf.string, tf.float32, tf.int64], [[], [], [2], []])
    return dict(zip([*FED, "label"], queue.dequeue_up_to(3), strict=True))
