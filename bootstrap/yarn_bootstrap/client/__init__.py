"""Starting, following and steering a run. Nothing here imports TensorFlow."""
