"""Only this layer knows what JAX, TensorFlow and their libraries call things. It imports none of them."""
