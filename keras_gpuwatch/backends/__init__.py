"""The only code that knows the internals of Keras, TensorFlow, JAX or torch."""
