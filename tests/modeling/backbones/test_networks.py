import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from numpy.testing import assert_allclose

from ctx_tf.modeling.backbones.resnet import Res5Head, ResNet
from ctx_tf.modeling.backbones.vgg import VGG16, VGGHead
from tests.modeling.backbones import seeded

IMAGES = tf.constant(seeded.generate_images())
ANY_IMAGES = tf.TensorSpec([None, None, None, 3])
BACKBONES = {
    "resnet": lambda **options: ResNet(10, 8, **options),
    "deformable": lambda **options: ResNet(10, 8, deformable=True, **options),
    "vgg": lambda **options: VGG16(4, **options),
}
each_backbone = pytest.mark.parametrize("build_layer", BACKBONES.values(), ids=BACKBONES)


@pytest.fixture(autouse=True)
def set_seed():
    tf_keras.utils.set_random_seed(0)


def compute_gradients(backbone, images):
    with tf.GradientTape() as tape:
        outputs = backbone(images)
    return tape.gradient(outputs, backbone.trainable_variables)


@each_backbone
def test_backbone_reloads_and_exports_with_dynamic_shapes(build_layer, tmp_path):
    backbone = build_layer(frozen_stages=1)
    images = tf_keras.Input([None, None, 3])
    model = tf_keras.Model(images, backbone(images))
    assert {level: maps.shape for level, maps in model.output.items()} == backbone.output_specs
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export")
    reloaded = tf_keras.models.load_model(tmp_path / "model.keras")
    exported = tf.saved_model.load(tmp_path / "export")
    assert len(reloaded.trainable_variables) == len(model.trainable_variables)
    for outputs in (reloaded(IMAGES), exported.serve(IMAGES)):
        for level, expected in backbone(IMAGES).items():
            assert_allclose(outputs[level], expected, atol=1e-4)


@pytest.mark.parametrize("build_layer", [lambda: Res5Head(10, 8), lambda: VGGHead(64)])
def test_head_reloads_and_accepts_any_roi_count(build_layer):
    head = build_layer()
    maps = seeded.generate_roi_maps(32)
    expected = head(maps, training=True)
    copy = tf_keras.layers.deserialize(tf_keras.layers.serialize(head))
    graph = tf.function(copy).get_concrete_function(tf.TensorSpec([None, 7, 7, 32]))
    copy.set_weights(head.get_weights())
    assert_allclose(graph(tf.constant(maps)), expected, atol=1e-5)
    assert graph(tf.constant(maps[:0])).shape == (0, 64)


@each_backbone
def test_backbone_graph_gradients_equal_eager_gradients(build_layer):
    backbone = build_layer(frozen_stages=0)
    eager = compute_gradients(backbone, IMAGES)
    fused = tf.function(
        lambda images: compute_gradients(backbone, images),
        input_signature=[ANY_IMAGES],
        autograph=False,
    )
    for actual, expected in zip(fused(IMAGES), eager, strict=True):
        assert np.any(expected)
        assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "counts"), [("resnet", [12, 11, 9, 6, 3, 0]), ("vgg", [26, 22, 18, 12, 6, 0])]
)
def test_frozen_stages_stop_training_and_gradients(name, counts):
    for frozen_stages, count in enumerate(counts):
        backbone = BACKBONES[name](frozen_stages=frozen_stages)
        with tf.GradientTape() as tape:
            tape.watch(IMAGES)
            outputs = backbone(IMAGES)
        assert len(backbone.trainable_variables) == count
        assert (tape.gradient(outputs, IMAGES) is None) == (frozen_stages > 0)


@each_backbone
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_backbone_runs_in_mixed_precision(build_layer, dtype):
    full, mixed = build_layer(), build_layer(dtype=f"mixed_{dtype}")
    expected = full(IMAGES)
    mixed(IMAGES)
    mixed.set_weights(full.get_weights())
    for level, maps in mixed(IMAGES).items():
        assert maps.dtype == dtype
        tolerance = 0.05 * np.max(expected[level])
        assert_allclose(tf.cast(maps, tf.float32), expected[level], atol=tolerance)
    assert all(
        np.isfinite(gradient).all() for gradient in compute_gradients(mixed, IMAGES[:1, :32, :32])
    )


@pytest.mark.parametrize("depth", [10, 152])
def test_random_resnet_keeps_input_scale(depth):
    for maps in ResNet(depth, 8)(IMAGES).values():
        assert 0.3 < np.std(maps) < 5


def test_random_resnet_learns_position_of_square():
    random = np.random.default_rng(0)
    backbone = ResNet(10, 8, frozen_stages=0)
    images = tf_keras.Input([32, 32, 3])
    logits = tf_keras.layers.Dense(4)(backbone(images)["5"][:, 0, 0])
    model = tf_keras.Model(images, logits)
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf_keras.optimizers.AdamW(2e-3, jit_compile=False), loss)
    squares = random.normal(size=(800, 32, 32, 3))
    corners = random.integers(24, size=(800, 2))
    for image, (y, x) in zip(squares, corners, strict=True):
        image[y : y + 8, x : x + 8] += 2
    quadrants = (corners >= 12) @ [2, 1]
    model.fit(squares[200:], quadrants[200:], batch_size=16, epochs=3, verbose=0)
    assert np.mean(np.argmax(model(squares[:200]), axis=1) == quadrants[:200]) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 19}, "got 19"),
        ({"depth": 18, "frozen_stages": 6}, "got 6"),
        ({"depth": 18, "last_level": 1}, "got 1"),
        ({"depth": 18, "last_level": 4, "deformable": True}, "needs last_level=5"),
    ],
)
def test_resnet_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ResNet(**options)
