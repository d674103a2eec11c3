"""An operation without a GPU kernel in its dtype would run on the host, between two copies."""

import pytest
import tensorflow as tf

from ctx_tf.optimization import optimizers
from ctx_tf.runtime.precision import use_compute_dtype
from tests import tiny
from tests.gpu_kernels import find_ops_without_gpu_kernel, requires_cuda_build

pytestmark = requires_cuda_build

CONTEXT, OPTIMIZER = "task.model.context.", "trainer.optimizer_config."
# Between them, these have every head, context part and optimizer. tests/layers/test_saving.py
# covers the tiled neighbor search, which runs in float32 only.
SMALL_C_RPN = {CONTEXT + "rpn.enabled": True, CONTEXT + "rpn.max_regions": 64}
SGD = {OPTIMIZER + "optimizer.type": "sgd"}
CASES = {
    "mask": ("bfloat16", "full", {}),
    "vgg": ("bfloat16", "none", SMALL_C_RPN | SGD | {CONTEXT + "pooling": "gap"}),
    "res5": ("float16", "none", {OPTIMIZER + "ema.average_decay": 0.9}),
    "drfcn": ("bfloat16", "paper", {CONTEXT + "rpn.enabled": False}),
}


@pytest.fixture(scope="module")
def batch_spec(scenes):
    task = tiny.DetectionTask(tiny.build_config(scenes, "mask").task)
    return task.build_inputs(task.task_config.train_data).element_spec


def test_find_ops_without_gpu_kernel_checks_dtypes_in_nested_functions():
    def trace_gather(dtype):
        def gather(values):
            return tf.cond(values[0] > 0, lambda: tf.gather_nd(values, [[0]]), lambda: values)

        return tf.function(gather, autograph=False).get_concrete_function(tf.TensorSpec([1], dtype))

    assert not find_ops_without_gpu_kernel(trace_gather(tf.float32))
    missing = find_ops_without_gpu_kernel(trace_gather(tf.float32), {tf.float32: tf.uint8})
    assert missing == {"GatherNd(Tindices=int32, Tparams=uint8)"}


@pytest.mark.parametrize("family", CASES)
def test_train_step_and_detect_have_gpu_kernels(scenes, batch_spec, monkeypatch, family):
    """Each graph is traced in one half-precision dtype, which marks the operations that vary."""
    dtype, context, settings = CASES[family]
    config = tiny.build_config(scenes, family, context, settings)
    with use_compute_dtype(dtype):
        task, model = tiny.build_task_and_model(config)
    runtime = config.runtime.replace(mixed_precision_dtype=dtype)
    optimizer = task.create_optimizer(config.trainer.optimizer_config, runtime)
    optimizers.create_state(optimizer, model.trainable_variables)
    if isinstance(optimizer, optimizers.WeightAverage):
        optimizer.shadow_copy(model)

    def train_and_detect(batch):
        return task.train_step(batch, model, optimizer), model.detect(batch["image"], batch["size"])

    monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type: [device_type])
    traced = tf.function(train_and_detect, autograph=False).get_concrete_function(batch_spec)
    for compute_dtype in (tf.float32, tf.bfloat16, tf.float16):
        missing = find_ops_without_gpu_kernel(traced, {tf.as_dtype(dtype): compute_dtype})
        assert not missing
