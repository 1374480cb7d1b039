"""TensorFlow, under Keras 3 or Keras 2."""
