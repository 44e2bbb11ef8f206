"""The formats that a run stores. Nothing here imports TensorFlow."""
