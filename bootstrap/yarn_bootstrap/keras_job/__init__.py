"""Training a compiled Keras 3 model over several machines."""
