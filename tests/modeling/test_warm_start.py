import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import yaml
from official.core import train_utils
from official.vision.configs import maskrcnn
from official.vision.modeling import factory as stock_factory
from official.vision.ops import anchor

import ctx_tf
from ctx_tf.modeling import class_layout
from ctx_tf.modeling.warm_start import warm_start
from ctx_tf.utils.errors import UserError
from tests import tiny

CLASSES = ["a", "b", "c"]
PER_CLASS_BOXES = {"task.model.detection_head.class_agnostic_bbox_pred": False}
PER_CLASS_MASKS = PER_CLASS_BOXES | {"task.model.mask_head.class_agnostic": False}


def build_task_and_model(scenes, classes, *options, seed=0):
    config = tiny.build_config(scenes, *options)
    config.task.override({"classes": classes, "model": {"num_classes": len(classes) + 1}})
    return tiny.build_task_and_model(config, seed)


def write_checkpoint(model, directory, classes=None):
    """With `classes`, the checkpoint is in best/ under a params.yaml that names them."""
    if classes is None:
        return tf.train.Checkpoint(model=model).write(directory / "ckpt-1")
    (directory / "params.yaml").write_text(yaml.safe_dump({"task": {"classes": classes}}))
    return write_checkpoint(model, directory / "best")


@pytest.fixture(scope="module")
def inputs(scenes):
    batch = tiny.read_first_batch(tiny.DetectionTask(tiny.build_config(scenes).task))
    return batch["image"][:2], batch["size"][:2]


@pytest.fixture(scope="module")
def source(scenes):
    _, model = build_task_and_model(scenes, CLASSES, "mask", "none", PER_CLASS_MASKS)
    tiny.perturb_variables(model.rpn_head.variables + model.detection_head.variables)
    return model


@pytest.mark.parametrize("context", ["paper", "full"])
def test_warm_start_with_added_context_keeps_detections(scenes, source, inputs, tmp_path, context):
    _, model = build_task_and_model(scenes, CLASSES, "mask", context, PER_CLASS_MASKS, seed=1)
    warm_start(model, write_checkpoint(source, tmp_path), CLASSES)
    expected, actual = source.detect(*inputs), model.detect(*inputs)
    assert expected["num_detections"].numpy().min() > 3
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        ("mask", "full", PER_CLASS_MASKS),
        ("vgg", "paper", {"task.model.context.rpn.enabled": False}),
        ("drfcn", "paper", PER_CLASS_BOXES | {"task.model.context.rpn.enabled": False}),
    ],
    ids=lambda options: options[0],
)
def test_initialize_with_added_and_reordered_classes_keeps_detections(
    scenes, inputs, tmp_path, monkeypatch, options
):
    _, source = build_task_and_model(scenes, CLASSES, *options)
    for name, part in source.get_parts().items():
        if name not in ("backbone", "decoder", "rpn_head"):
            tiny.perturb_variables(part.trainable_variables, 0.02)
    expected = source.detect(*inputs)
    assert expected["num_detections"].numpy().min() > 3
    task, model = build_task_and_model(scenes, ["c", "x", "A", "y", "b"], *options, seed=1)
    task.task_config.init_checkpoint = write_checkpoint(source, tmp_path, CLASSES)
    source_labels = np.array([0, 3, -1, 1, -1, 2])

    task.initialize(model)
    actual = model.detect(*inputs)
    assert (source_labels[actual["detection_classes"]] >= 0).all()
    scores = (outputs["detection_scores"][:, :3] for outputs in (actual, expected))
    np.testing.assert_allclose(*scores, rtol=0.02)

    # Without the probability that the new classes take, nothing changes at all.
    monkeypatch.setattr(class_layout, "_NEW_CLASS_ODDS", 1e-12)
    task.initialize(model)
    actual = model.detect(*inputs)
    actual["detection_classes"] = source_labels[actual["detection_classes"]]
    for name in expected:
        tolerance = 1e-2 if "boxes" in name else 1e-4
        np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, err_msg=name)


def test_warm_start_with_removed_class(scenes, source, tmp_path):
    _, model = build_task_and_model(scenes, ["c", "a"], "mask", "none", PER_CLASS_MASKS, seed=1)
    initial_kernel = model.detection_head.classifier.kernel.numpy()
    warm_start(model, write_checkpoint(source, tmp_path), ["c", "a"])  # Without class names.
    np.testing.assert_array_equal(model.detection_head.classifier.kernel, initial_kernel)
    for actual, expected in zip(model.get_weights(), source.get_weights(), strict=True):
        assert actual.shape != expected.shape or np.array_equal(actual, expected)

    warm_start(model, write_checkpoint(source, tmp_path, CLASSES), ["c", "a"])
    for actual, expected in zip(model.get_weights(), source.get_weights(), strict=True):
        if actual.shape != expected.shape:
            by_label = np.split(expected, 4, axis=-1)
            expected = np.concatenate([by_label[label] for label in (0, 3, 1)], axis=-1)
        np.testing.assert_array_equal(actual, expected)


def test_warm_start_keeps_initial_regressor_if_it_becomes_class_agnostic(scenes, source, tmp_path):
    _, model = build_task_and_model(scenes, CLASSES, "fpn", "none", seed=1)
    head = model.detection_head
    initial_kernel = head.regressor.kernel.numpy()
    warm_start(model, write_checkpoint(source, tmp_path, CLASSES), CLASSES)
    np.testing.assert_array_equal(head.regressor.kernel, initial_kernel)
    np.testing.assert_array_equal(head.classifier.kernel, source.detection_head.classifier.kernel)


def test_warm_start_rejects_another_architecture(scenes, source, tmp_path):
    config = tiny.build_config(scenes, "fpn", "none", {"task.model.detection_head.fc_dims": 32})
    _, model = tiny.build_task_and_model(config)
    with pytest.raises(UserError, match=r"holds another detector.*detection_head"):
        warm_start(model, write_checkpoint(source, tmp_path, CLASSES), config.task.classes)


def test_initialize_from_stock_checkpoint_gives_stock_outputs(scenes, tmp_path):
    params = maskrcnn.maskrcnn_resnetfpn_coco()
    params.task.model.override(
        {
            "num_classes": 5,
            "input_size": [128, 128, 3],
            "backbone": {"resnet": {"model_id": 10, "depth_multiplier": 0.25}},
            "decoder": {"fpn": {"num_filters": 16}},
            "rpn_head": {"num_filters": 16},
            "detection_head": {"num_convs": 1, "num_filters": 8, "fc_dims": 32},
            "mask_head": {"num_convs": 1, "num_filters": 8},
            "norm_activation": {"use_sync_bn": False},
            "detection_generator": {"nms_version": "batched"},
        }
    )
    tf_keras.utils.set_random_seed(0)
    spec = tf_keras.layers.InputSpec(shape=[None, 128, 128, 3])
    stock = stock_factory.build_maskrcnn(spec, params.task.model)
    images, image_sizes = (
        tf.random.stateless_normal([1, 128, 128, 3], [0, 0]),
        tf.fill([1, 2], 128.0),
    )
    anchors = anchor.Anchor(2, 6, 1, [0.5, 1.0, 2.0], 8.0, [128, 128]).multilevel_boxes
    anchors = {level: boxes[tf.newaxis] for level, boxes in anchors.items()}
    stock(images, image_sizes, anchors, training=False)
    tiny.perturb_variables(stock.variables)
    expected = stock(images, image_sizes, anchors, training=False)
    tf.train.Checkpoint(model=stock, **stock.checkpoint_items).write(tmp_path / "ckpt-7")
    train_utils.serialize_config(params, str(tmp_path))

    config = ctx_tf.experiment_config(
        scenes.path,
        experiment="ctx_maskrcnn_r50",
        params_override={"task.init_checkpoint": str(tmp_path)},
    )
    task, model = tiny.build_task_and_model(config, seed=1)
    task.initialize(model)
    first_stage = model.run_first_stage(images, image_sizes)
    logits = np.concatenate([np.ravel(x) for _, x in sorted(expected["rpn_scores"].items())])
    actual, _ = first_stage.rpn.predict(tf.range(logits.size)[tf.newaxis])
    np.testing.assert_allclose(actual[0], logits, atol=1e-4)

    boxes, labels = tf.constant([[[10.0, 20, 70, 90], [0, 0, 30, 40]]]), tf.constant([[1, 4]])
    maps = stock.decoder(stock.backbone(images))
    classes, deltas = stock.detection_head[0](stock.roi_aligner(maps, boxes))
    regions = model.classify_rois(first_stage, boxes, labels > 0)
    np.testing.assert_allclose(regions.logits, classes, atol=1e-4)
    np.testing.assert_allclose(np.reshape(regions.deltas, deltas.shape), deltas, atol=1e-4)
    masks = stock.mask_head([stock.mask_roi_aligner(maps, boxes), labels])
    actual, _ = model.mask_head.predict_masks(first_stage.aligner, boxes, labels, labels > 0)
    np.testing.assert_allclose(actual, masks[0], atol=1e-4)
