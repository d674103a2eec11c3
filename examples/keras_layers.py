"""The context layers in a plain Keras model, which learns to correct noisy boxes.

The RoI maps here are noise, so a region alone cannot tell how its box is wrong. Its neighbors can.
"""

import ctx_tf  # noqa: F401  It chooses the CPU kernels, which must precede TensorFlow.

# isort: split
import numpy as np
import tf_keras

from ctx_tf.layers.context_refinement import ContextRefinement
from ctx_tf.layers.region_average_pooling import RegionAveragePooling


def build_model() -> tf_keras.Model:
    roi_maps = tf_keras.Input([None, 3, 3, 8])  # any number of regions per image
    boxes = tf_keras.Input([None, 4])  # ymin, xmin, ymax, xmax
    class_scores = tf_keras.Input([None, 1])

    with_context = RegionAveragePooling()(roi_maps)
    features = tf_keras.layers.Reshape([-1, 3 * 3 * 8])(with_context)
    features = tf_keras.layers.Dense(4, activation="tanh")(features)
    corrections = ContextRefinement(num_outputs=4)(features, boxes, class_scores)
    return tf_keras.Model([roi_maps, boxes, class_scores], corrections)


def generate_images(count: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Sixteen regions around one object per image, and their errors in units of its size."""
    random = np.random.default_rng(seed)
    errors = random.normal(0, 0.08, (count, 16, 4))
    boxes = random.uniform(0, 200, (count, 1, 1)) + 100 * (np.array([0, 0, 1, 1]) - errors)
    roi_maps = random.normal(size=(count, 16, 3, 3, 8))
    return [roi_maps, boxes, random.uniform(0.5, 1, (count, 16, 1))], errors


def main() -> tuple[float, float]:
    tf_keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(tf_keras.optimizers.Adam(0.02), loss="mae")
    held_out = generate_images(32, seed=1)
    before = model.evaluate(*held_out, verbose=0)
    model.fit(*generate_images(256, seed=0), batch_size=16, epochs=8, verbose=0)
    after = model.evaluate(*held_out, verbose=0)
    print(f"Mean error of a box's edge: {before:.1%} of its size, then {after:.1%} with context")
    return before, after


if __name__ == "__main__":
    main()
