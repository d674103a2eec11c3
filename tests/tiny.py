"""Narrow detectors and their batches, for tests."""

import tensorflow as tf
import tf_keras

import ctx_tf
from ctx_tf.runtime.cluster import get_mirrored_strategy
from ctx_tf.tasks.detection import DetectionTask
from tools.check_detectors import build_reduced_options

ONE_DEVICE = {"runtime.distribution_strategy": "one_device"}


def get_strategy(replica_count):
    return get_mirrored_strategy(tuple(f"/device:CPU:{index}" for index in range(replica_count)))


def build_options(family="fpn", context="full", settings=None):
    options = build_reduced_options(family)
    options["params_override"] |= ONE_DEVICE | (settings or {})
    return options | {"context": context}


def build_config(dataset, *args, **kwargs):
    return ctx_tf.experiment_config(dataset.path, **build_options(*args, **kwargs))


def build_task_and_model(config, seed=0):
    tf_keras.utils.set_random_seed(seed)
    task = DetectionTask(config.task)
    return task, task.build_model()


def read_first_batch(task):
    return next(iter(task.build_inputs(task.task_config.train_data)))


def perturb_variables(variables, deviation=0.05):
    """Adds seeded noise, so that zero-initialized layers are no longer the identity."""
    for index, variable in enumerate(variables):
        variable.assign_add(tf.random.stateless_normal(variable.shape, [0, index], 0, deviation))
