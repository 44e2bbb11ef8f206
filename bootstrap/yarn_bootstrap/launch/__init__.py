"""Starting a run on this machine or on YARN. Nothing here imports TensorFlow."""
