"""Loads SavedModels in a process that has TensorFlow, and cannot import this project."""

import json
import subprocess
import sys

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
