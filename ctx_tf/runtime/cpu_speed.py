"""A quick measurement of this machine's speed, for the expected time of a run."""

import timeit

import tensorflow as tf

_MATRIX_SIDE, _REPEATS = 768, 5
_REFERENCE_FLOPS = 1e11  # Of 2 AVX2 cores in float32.
# Training gains less than a large matrix product from more cores and wider instructions.
_SCALING_EXPONENT = 0.7


def measure_speedup(dtype: str) -> float:
    """Returns about how many times as fast as 2 AVX2 cores this machine trains in `dtype`."""
    with tf.device("CPU"):
        matrix = tf.ones([_MATRIX_SIDE, _MATRIX_SIDE], dtype)
        seconds = min(timeit.repeat(lambda: tf.matmul(matrix, matrix), number=1, repeat=_REPEATS))
    speedup = 2 * _MATRIX_SIDE**3 / seconds / _REFERENCE_FLOPS
    return min(speedup, speedup**_SCALING_EXPONENT)
