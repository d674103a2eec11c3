import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.losses.box_regression import compute_box_loss


@given(st.integers(0, 1000), st.sampled_from([1.0, 8.0]), st.sampled_from([1 / 9, 1.0]))
def test_compute_box_loss_equals_smooth_l1_over_positives(seed, min_count, beta):
    rng = np.random.default_rng(seed)
    deltas, targets = np.float32(rng.normal(0, 0.5, (2, 3, 10, 4)))
    positive = rng.random((3, 10)) < [[0], [0.3], [0.9]]
    targets[~positive] = np.nan  # As the deltas of an empty box can be.
    expected = np.zeros(3)
    for image, row in np.argwhere(positive):
        for error in np.abs(deltas[image, row] - targets[image, row]):
            loss = 0.5 * error**2 / beta if error < beta else error - 0.5 * beta
            expected[image] += loss / 4 / max(positive[image].sum(), min_count)
    actual = compute_box_loss(deltas, targets, positive, min_count, beta)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
