"""The process in each container that outlives its tasks. It imports no TensorFlow."""
