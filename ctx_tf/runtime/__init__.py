"""TensorFlow's start-up, devices, workers and precision."""
