"""How tasks find each other and are kept alive. Nothing here imports TensorFlow."""
