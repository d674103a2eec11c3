import dataclasses
import functools
import math
import re
from pathlib import Path

import pytest
import yaml
from official.core import exp_factory
from PIL import Image

from ctx_tf.configs import fitting, names, resolver, settings
from ctx_tf.configs.planning import planner
from ctx_tf.data.dataset import Dataset, SplitInfo
from ctx_tf.images.pixel_format import PixelFormat
from ctx_tf.runtime.devices import Devices
from ctx_tf.utils.errors import UserError
from tests.data.glyphs import build_record
from tests.utils.test_yaml_loading import build_nested_aliases

MODEL, OPTIMIZATION = "task.model.", "trainer.optimizer_config."
CPU = Devices(1, "CPU")
RANDOM_WEIGHTS = f"{MODEL}backbone_weights=random"


@pytest.fixture(autouse=True)
def no_shards(monkeypatch):
    """Every dataset has 4:3 images with objects of a medium size."""
    monkeypatch.setattr(Dataset, "list_files", lambda *_: [])
    record = build_record(Image.new("RGB", (640, 480)), [[0, 0, 60, 60]], [1])
    monkeypatch.setattr(planner, "sample_records", lambda *_: [record])


def build_dataset(image_count=1000, max_objects=5, classes=("a", "b"), **fields):
    train = SplitInfo(image_count, objects=3 * image_count, max_objects=max_objects, masks=0)
    splits = dict.fromkeys(["val", "test"], dataclasses.replace(train, pictures=10))
    ids = tuple(range(len(classes)))
    return Dataset(Path("records"), classes, ids, splits | {"train": train}, "", **fields)


def build_16_bit_dataset(bit_depth):
    return build_dataset(pixel_format=PixelFormat(bit_depth), has_16_bit_images=True)


def resolve_new(datasets=None, devices=CPU, initial=None, **options):
    plan = resolver.resolve_new_model(resolver.parse_request(**options), initial)
    fitting.fit_to_data(plan, datasets or [build_dataset()], devices)
    return plan.setup


@functools.cache
def get_default_setup():
    """3,000 steps of 4 images."""
    return resolve_new(experiment="ctx_fasterrcnn_small", epochs=12)


def resume(stored=None, completed_steps=10, datasets=None, devices=CPU, **options):
    run = resolver.StoredRun(Path("run"), stored or get_default_setup(), completed_steps)
    plan = resolver.resolve_resumed_run(resolver.parse_request(**options), run)
    fitting.fit_to_data(plan, datasets or [build_dataset()], devices)
    return plan.setup.config


def resolve_stored(stored=None, **options):
    request = resolver.parse_request(**options)
    return resolver.resolve_stored_model(request, stored or get_default_setup(), Path("run"))


def get_schedule(config):
    return config.trainer.optimizer_config.learning_rate.get()


# Options


def test_parse_request_merges_repeated_overrides():
    request = resolver.parse_request(
        params_override=["trainer.train_steps=5", "trainer.max_to_keep=1"], seed=None
    )
    assert request.overrides == {"trainer.train_steps": 5, "trainer.max_to_keep": 1}


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [(512, [512, 512]), ("512", [512, 512]), ((48, 64), [48, 64]), ("48x64", [48, 64])],
)
def test_parse_request_expands_image_size(image_size, expected):
    overrides = resolver.parse_request(image_size=image_size).overrides
    assert overrides == {f"{MODEL}input_size": expected}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Unknown option epoch."),
        ({"experiment": "yolo"}, "Unknown experiment yolo"),
        ({"context": "all"}, "Unknown context all"),
        ({"config_file": "rap_voc_rap", "context": "none"}, "Leave out --context"),
        ({"epochs": math.nan}, "--epochs must be a number above 0; got nan"),
        ({"batch_size": 2.5}, "--batch_size must be an integer above 0; got 2.5"),
        ({"learning_rate": "fast"}, "--learning_rate must be a number above 0; got 'fast'"),
        ({"image_size": [1, 2, 3]}, "--image_size must be one or two integers"),
    ],
)
def test_parse_request_rejects_invalid_option(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolver.parse_request(**options)


@pytest.mark.parametrize(
    ("schedule", "name"), [("cosine", "initial_learning_rate"), ("constant", "learning_rate")]
)
def test_shorthands_set_batch_and_current_schedule(schedule, name):
    override = f"{OPTIMIZATION}learning_rate.type={schedule}"
    config = resolve_new(params_override=override, batch_size=6, learning_rate=0.003).config
    assert config.task.train_data.global_batch_size == 6
    assert getattr(get_schedule(config), name) == 0.003


def test_learning_rate_rescales_stepwise_schedule():
    config = resolve_new(config_file="rap_voc_rap", learning_rate=0.004).config
    assert get_schedule(config).values == pytest.approx([4e-3, 4e-4, 4e-5])


# A new model


@pytest.mark.parametrize("name", names.EXPERIMENTS)
def test_experiment_is_registered_without_cloud_service(name):
    config = exp_factory.get_exp_config(name)
    assert config.task.model.include_mask == ("maskrcnn" in name)
    assert not config.trainer.preemption_on_demand_checkpoint and "://" not in str(config.as_dict())


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("none", (False, "none", False, "none", False)),
        ("paper", (True, "paper", True, "rap", False)),
        ("full", (False, "repooled", False, "none", True)),
    ],
)
@pytest.mark.parametrize("experiment", ["ctx_maskrcnn_small", "ctx_drfcn_r101"])
def test_context_sets_documented_switches(experiment, context, expected):
    """`expected` is the table at the top of docs/method.md."""
    request = resolver.parse_request(experiment=experiment, context=context)
    setup = resolver.resolve_new_model(request).setup
    actual = setup.config.task.model.context
    stage = actual.second_stage
    switches = actual.rpn.enabled, stage.type, stage.duplicate_penalty
    assert (*switches, actual.pooling, actual.scene_loss) == expected
    assert str(setup) == f"{experiment}, context {context}"


@pytest.mark.parametrize("name", sorted(set(settings.list_recipes()) - {"demo"}))
def test_recipe_enables_only_its_own_parts(name):
    setup = resolver.resolve_new_model(resolver.parse_request(config_file=name)).setup
    context, row = setup.config.task.model.context, name.split("_")[2]
    assert context.rpn.enabled == row.startswith("c")
    assert (context.second_stage.type == "paper") == (row.startswith("c") and row != "crpn")
    assert context.pooling == (row if row in ("gap", "rap") else "none") and not context.scene_loss
    is_baseline = row in ("frcnn", "drfcn", "maskrcnn")
    assert str(setup).endswith("context none" if is_baseline else "context custom")


@pytest.mark.parametrize(
    ("override", "preset"),
    [
        ("", "medium"),
        ("task.model.backbone.dinov2.size=base", "medium"),
        ("task.model.backbone.type=dinov2,task.model.backbone_weights=random", "medium"),
        ("task.model.backbone_weights={weights}", "medium"),
        ("task.model.backbone_weights={weights}/resnet", "small"),
        ("task.model.backbone_weights={weights}/resnet/model.safetensors", "small"),
        (RANDOM_WEIGHTS, "small"),
        ("task.model.backbone.resnet.model_id=34", "small"),
        ("task.model.frozen_stages=1", "small"),
    ],
)
def test_resolve_new_model_selects_experiment_that_has_the_settings(tmp_path, override, preset):
    for name in ("resnet", "dinov2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").touch()
    request = resolver.parse_request(params_override=override.format(weights=tmp_path))
    assert resolver.resolve_new_model(request).setup.experiment == f"ctx_fasterrcnn_{preset}"


@pytest.mark.parametrize("experiment", ["ctx_fasterrcnn_small", "ctx_fasterrcnn_medium"])
def test_params_file_reproduces_its_model_on_other_data(tmp_path, experiment):
    stored = resolve_new([build_dataset(50)], experiment=experiment)
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(stored.config.as_dict()))
    paths = {f"task.{name}_data.input_path": "" for name in ("train", "validation")}
    setup = resolve_new(config_file=tmp_path / "params.yaml", params_override=paths)
    assert setup.experiment == experiment and not settings.diff_configs(setup.config, stored.config)


def test_overrides_beat_files_which_beat_context(tmp_path):
    file = tmp_path / "custom.yaml"
    file.write_text("task: {model: {context: {pooling: gap, rpn: {enabled: true, tau: 0.6}}}}")
    override = f"{MODEL}context.rpn.tau=0.7"
    setup = resolve_new(context="none", config_file=file, params_override=override)
    context = setup.config.task.model.context
    assert (context.pooling, context.rpn.enabled, context.rpn.tau) == ("gap", True, 0.7)


def test_resolve_new_model_inherits_architecture_but_not_classes():
    source = resolve_new([build_16_bit_dataset(12)], image_size=96, context="none")
    initial = resolver.InitialCheckpoint(Path("run/ckpt-9"), source)
    reordered = resolve_new([build_dataset(classes=("b", "a"))], initial=initial).config.task
    assert (reordered.classes, reordered.init_checkpoint) == (["a", "b"], str(initial.prefix))
    assert reordered.model.input_size == [96, 96] and reordered.model.context.scene_loss
    assert reordered.model.get_pixel_format() == PixelFormat()
    extended = resolve_new([build_dataset(classes=("c", "a", "b"))], initial=initial).config.task
    assert (extended.classes, extended.model.num_classes) == (["c", "a", "b"], 4)
    with pytest.raises(UserError, match="cannot start ctx_fasterrcnn_r50"):
        resolve_new(initial=initial, experiment="ctx_fasterrcnn_r50")


# Datasets and devices


@pytest.mark.parametrize(("image_count", "steps"), [(8, 300), (205, 1000), (10_000, 30_000)])
@pytest.mark.parametrize(
    "options",
    [{"experiment": "ctx_fasterrcnn_r101", "batch_size": 4}, {"params_override": RANDOM_WEIGHTS}],
)
def test_fit_to_data_gives_12_epochs_to_detector_of_unknown_cost(options, image_count, steps):
    config = resolve_new([build_dataset(image_count)], **options).config
    assert config.trainer.train_steps == get_schedule(config).decay_steps == steps
    assert config.task.model.num_classes == 3 and not config.task.train_data.pad_to_input_size


def test_fit_to_data_scales_batch_rate_and_steps_with_replicas():
    config = resolve_new(devices=Devices(4, "CPU"), epochs=2).config
    assert (config.task.train_data.global_batch_size, config.trainer.train_steps) == (16, 125)
    assert get_schedule(config).initial_learning_rate == 2e-3


@pytest.mark.parametrize(
    ("name", "batch_size", "rate"),
    [("small", 16, 1e-3 * 2), ("r50", 8, 4e-4 * 2), ("vgg16", 4, 1e-4 * math.sqrt(2))],
)
def test_fit_to_data_uses_gpu_defaults(name, batch_size, rate):
    config = resolve_new(devices=Devices(2, "GPU"), experiment=f"ctx_fasterrcnn_{name}").config
    assert config.task.train_data.global_batch_size == batch_size
    assert config.task.validation_data.global_batch_size == batch_size
    assert config.task.train_data.pad_to_input_size
    assert get_schedule(config).initial_learning_rate == pytest.approx(rate)


@pytest.mark.parametrize(
    ("image_count", "batch_size", "steps"), [(4, 8, 150), (20, 16, 750), (200, 64, 1000)]
)
def test_fit_to_data_gives_small_dataset_enough_steps_on_many_gpus(image_count, batch_size, steps):
    config = resolve_new([build_dataset(image_count)], Devices(8, "GPU")).config
    assert config.task.train_data.global_batch_size == batch_size
    assert config.trainer.train_steps == steps


def test_fit_to_data_keeps_explicit_rate():
    override = {f"{OPTIMIZATION}learning_rate.cosine.initial_learning_rate": 0.003}
    config = resolve_new(devices=Devices(4, "CPU"), params_override=override).config
    assert get_schedule(config).initial_learning_rate == 0.003


def test_fit_to_data_sets_rate_of_other_optimizers_and_schedules():
    constant = resolve_new(params_override=f"{OPTIMIZATION}learning_rate.type=constant")
    assert get_schedule(constant.config).learning_rate == 1e-3
    sgd = resolve_new(batch_size=16, params_override=f"{OPTIMIZATION}optimizer.type=sgd")
    assert get_schedule(sgd.config).initial_learning_rate == 0.02


def test_fit_to_data_shrinks_shuffle_buffer_for_large_images(monkeypatch, tmp_path):
    with (tmp_path / "shard").open("wb") as shard:
        shard.truncate(100 * 2**23)
    monkeypatch.setattr(Dataset, "list_files", lambda *_: [tmp_path / "shard"])
    assert resolve_new([build_dataset(100)]).config.task.train_data.shuffle_buffer_size == 64


def test_fit_to_data_rescales_stepwise_boundaries_to_epochs():
    config = resolve_new([build_dataset(990)], config_file="rap_voc_rap", epochs=2).config
    assert (config.trainer.train_steps, get_schedule(config).boundaries) == (1000, [250, 750])


@pytest.mark.parametrize(("max_objects", "limit"), [(20, 100), (450, 450)])
def test_fit_to_data_raises_limits_only_for_crowded_images(max_objects, limit):
    model = resolve_new([build_dataset(max_objects=max_objects)]).config.task.model
    assert model.detection_generator.max_num_detections == limit
    assert model.roi_generator.test_num_proposals >= 2 * max_objects


def test_fit_to_data_takes_pixel_format_from_datasets(capsys):
    setup = resolve_new([build_dataset(), build_16_bit_dataset(12)])
    assert setup.config.task.model.get_pixel_format() == PixelFormat(12)
    assert not capsys.readouterr().out
    mixed = resolve_new([build_16_bit_dataset(10), build_16_bit_dataset(12)])
    assert mixed.config.task.model.get_pixel_format() == PixelFormat(12)
    assert "converted with PixelFormat(bit_depth=10" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experiment": "ctx_maskrcnn_small"}, "boxes but no masks"),
        ({"params_override": "task.gradient_accumulation_steps=3"}, "a multiple of 3"),
        ({"batch_size": 6, "devices": Devices(4, "GPU")}, "6, which does not divide among 4"),
        ({"params_override": "task.model.num_classes=91"}, "follows from the data"),
    ],
)
def test_fit_to_data_rejects_mismatch(options, message):
    with pytest.raises(UserError, match=message):
        resolve_new(**options)


@pytest.mark.parametrize("train_split", ["train+val", "all"])
def test_check_validation_split_rejects_training_split(train_split):
    config = resolve_new(params_override={"task.train_data.split": train_split}).config
    with pytest.raises(UserError, match="which is trained on"):
        fitting.check_validation_split(config, build_dataset())


# A resumed run, and a stored model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": "none"}, "second_stage.type is repooled, not none"),
        ({"experiment": "ctx_fasterrcnn_r50"}, "holds ctx_fasterrcnn_small"),
        ({"params_override": f"{MODEL}detection_head.fc_dims=8"}, "fc_dims is 512, not 8"),
        ({"params_override": f"{MODEL}pixel_format.bit_depth=12"}, "bit_depth is 16, not 12"),
        ({"params_override": f"{OPTIMIZATION}ema.average_decay=0.9"}, "ema is off, not on"),
        ({"params_override": f"{OPTIMIZATION}muon_rate_factor=0"}, "muon_rate_factor is on"),
    ],
)
@pytest.mark.parametrize("resolve", [resume, resolve_stored])
def test_stored_model_cannot_become_another_detector(resolve, options, message):
    with pytest.raises(UserError, match=message):
        resolve(**options)


@pytest.mark.parametrize(
    ("key", "value", "difference"),
    [
        (f"{MODEL}input_size", [64, 64], "is [288,384], not [64,64]"),
        (f"{MODEL}detection_generator.max_num_detections", 5, "is 100, not 5"),
        (f"{MODEL}roi_generator.test_num_proposals", 5, "is 160, not 5"),
        ("task.serving_dtype", "bfloat16", "is float32, not bfloat16"),
        ("task.validation_data.split", "test", "is val, not test"),
    ],
)
def test_inference_setting_is_rejected_on_resume_only(key, value, difference):
    with pytest.raises(UserError, match=re.escape(f"{key} {difference}")):
        resume(params_override={key: value})
    assert settings.get_setting(resolve_stored(params_override={key: value}).config, key) == value


def test_resolve_resumed_run_accepts_the_original_command():
    options = {"config_file": "rap_voc_rap", "epochs": 2, "learning_rate": 0.007, "image_size": 64}
    options["params_override"] = "task.init_checkpoint=moved/plain"
    source = resolve_new(config_file="rap_voc_frcnn")
    stored = resolve_new(
        initial=resolver.InitialCheckpoint(Path("plain/ckpt-9"), source), **options
    )
    for completed_steps in (10, stored.config.trainer.train_steps):
        assert not settings.diff_configs(resume(stored, completed_steps, **options), stored.config)
    with pytest.raises(UserError, match="init_checkpoint is plain/ckpt-9, not other"):
        resume(stored, params_override="task.init_checkpoint=other")


def test_resolve_resumed_run_replaces_validation_split_that_is_trained_on():
    config = resume(
        params_override="task.train_data.split=train+val,task.validation_data.split=test"
    )
    assert config.task.validation_data.split == "test"


def test_finished_run_rejects_training_setting_unless_it_trains_on():
    with pytest.raises(UserError, match=r"finished its 3,000 steps.*rate is 0\.001, not 0\.01"):
        resume(completed_steps=3000, learning_rate=0.01)
    config = resume(completed_steps=3000, learning_rate=0.01, epochs=20)
    assert get_schedule(config).initial_learning_rate == 0.01
    assert get_schedule(config).decay_steps == 5000


def test_resumed_run_keeps_batch_and_limits_on_other_devices_and_data():
    config = resume(datasets=[build_dataset(max_objects=450)], devices=Devices(2, "GPU"))
    assert settings.diff_configs(get_default_setup().config, config) == {
        "task.train_data.pad_to_input_size": (False, True),
        "task.validation_data.global_batch_size": (4, 16),
    }


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (build_dataset(classes=("a", "c")), "Only in the data: c. Only in the model: b"),
        (build_16_bit_dataset(12), "bit_depth=16.* was converted with .*bit_depth=12"),
    ],
)
def test_resumed_run_rejects_incompatible_dataset(dataset, message):
    with pytest.raises(UserError, match=message):
        resume(datasets=[dataset])


def test_resolve_stored_model_resets_gpus_and_ignores_training_settings(capsys):
    stored = resolve_new(params_override="runtime.num_gpus=4")
    config = resolve_stored(stored, seed=7, batch_size=3).config
    assert settings.diff_configs(stored.config, config) == {
        "runtime.num_gpus": (4, 0),
        "task.validation_data.global_batch_size": (4, 3),
    }
    assert "task.train_data.seed" in capsys.readouterr().out


def test_resolve_stored_model_is_independent_of_current_context_definition(monkeypatch):
    stored = get_default_setup()
    monkeypatch.setitem(names.CONTEXTS, "full", names.CONTEXTS["paper"])
    assert not settings.diff_configs(resolve_stored(context="full").config, stored.config)


def test_resolve_stored_model_raises_proposal_limits_with_detection_limit():
    overrides = {
        f"{MODEL}detection_generator.max_num_detections": 300,
        f"{MODEL}roi_generator.test_pre_nms_top_k": 700,
    }
    generator = resolve_stored(params_override=overrides).config.task.model.roi_generator
    assert (generator.test_num_proposals, generator.test_pre_nms_top_k) == (600, 700)


def test_fit_validation_batch_follows_devices():
    setup = resolve_stored()
    fitting.fit_validation_batch(setup, resolver.parse_request(), Devices(3, "GPU"))
    assert setup.config.task.validation_data.global_batch_size == 24


def test_get_inference_settings_lists_overrides():
    actual = resolver.get_inference_settings(resolve_stored(image_size=64).config)
    assert actual[f"{MODEL}input_size"] == [64, 64] and actual["task.serving_dtype"] == "float32"
    assert f"{MODEL}roi_generator.num_proposals" not in actual


@pytest.mark.parametrize("scale", [0, 0.5])
def test_get_inference_settings_lists_tiling_only_if_it_is_on(scale):
    config = resolve_stored(params_override={f"{MODEL}tiling.scale": scale}).config
    assert (f"{MODEL}tiling.overlap" in resolver.get_inference_settings(config)) == bool(scale)


def test_read_stored_config_keeps_class_names_that_look_like_numbers(tmp_path):
    config = resolve_new([build_dataset(classes=("1e3", "no"))]).config
    (tmp_path / "params.yaml").write_text(yaml.safe_dump(config.as_dict()))
    assert not settings.diff_configs(resolver.read_stored_config(tmp_path / "params.yaml"), config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_nested_aliases("[%s]"), "its aliases expand"),
        ("", "is corrupt"),
        ("task: {model: {backbone: {type: vgg}, depth: 3}}", "'depth' does not exist"),
    ],
    ids=["aliases", "empty", "unknown_key"],
)
def test_read_stored_config_rejects_corrupt_file(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolver.read_stored_config(tmp_path / "params.yaml")
