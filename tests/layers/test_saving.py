"""One harness that saves, reloads and exports every layer."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from ctx_tf.layers.context_refinement import ContextFusion, ContextRefinement
from ctx_tf.layers.region_average_pooling import RegionAveragePooling
from tests.gpu_kernels import find_ops_without_gpu_kernel, requires_cuda_build
from tests.layers.fusion_oracle import generate_regions, randomize_weights


def generate_region_inputs(batch, count):
    return list(generate_regions(0, batch, count))


def generate_roi_maps(batch, count):
    random = np.random.default_rng(0)
    shapes = (batch, 3, 2, 2, 4), (batch, count, 2, 2, 4), (batch, count)
    return [random.uniform(size=shape).astype(np.float32) for shape in shapes]


CASES = {
    "fusion": (lambda: ContextFusion(0.6), generate_region_inputs),
    "refinement": (lambda: ContextRefinement(3, (5, 4), 2, True, 0.4), generate_region_inputs),
    "no neighbors": (lambda: ContextRefinement(3, use_neighbours=False), generate_region_inputs),
    "pooling": (RegionAveragePooling, generate_roi_maps),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A model around the layer, for any batch and number of regions, and its source of inputs."""
    build_layer, generate_inputs = CASES[request.param]
    inputs = [tf_keras.Input([None, *x.shape[2:]], dtype=x.dtype) for x in generate_inputs(1, 1)]
    model = tf_keras.Model(inputs, build_layer()(*inputs))
    randomize_weights(model)
    return model, generate_inputs


@pytest.fixture(scope="module")
def serve(case):
    model, _ = case
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    return tf.function(lambda *inputs: model(list(inputs)), input_signature=specs)


def test_keras_file_round_trip(case, tmp_path):
    model, generate_inputs = case
    model.save(tmp_path / "model.keras")
    loaded = tf_keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(generate_inputs(2, 20)), model(generate_inputs(2, 20)))


def test_saved_model_round_trip(case, serve, tmp_path):
    model, generate_inputs = case
    module = tf.Module()
    module.weights, module.serve = model.weights, serve
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for batch, count in [(2, 20), (1, 600), (0, 600), (2, 0)]:
        inputs = generate_inputs(batch, count)
        np.testing.assert_allclose(loaded.serve(*inputs), model(inputs), atol=1e-4)


@requires_cuda_build
def test_layer_has_gpu_kernels(serve):
    assert not find_ops_without_gpu_kernel(serve.get_concrete_function())


def test_keras_layers_example_learns_from_context():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "keras_layers.py"))
    before, after = example["main"]()
    assert after < before / 2
