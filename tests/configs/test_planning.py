import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies
from PIL import Image

from ctx_tf.configs import fitting, resolver
from ctx_tf.configs.planning import planner, rules
from ctx_tf.configs.planning.geometry import Geometry
from ctx_tf.configs.settings import diff_configs
from ctx_tf.data.dataset import Dataset, SplitInfo
from ctx_tf.data.statistics import DatasetStatistics
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.ops.tile_pyramid import TilePyramid
from ctx_tf.runtime.devices import Devices
from tests.data.glyphs import build_record, generate_records

CPU, GPU = Devices(1, "CPU"), Devices(1, "GPU")
BUDGET_SECONDS = 60 * rules.PRESETS["medium"].budget_minutes
AERIAL = {"image_size": (2000, 3000), "object_size": (28, 28), "image_count": 30}


@dataclasses.dataclass(frozen=True)
class Data:
    """A dataset of equal images, whose objects lie on the diagonal."""

    image_size: tuple = (480, 640)
    object_size: tuple = (60, 60)
    image_count: int = 400
    object_count: int = 3
    records: tuple = ()

    def fit(self, plan, devices=CPU):
        corners = np.linspace(0, np.subtract(self.image_size, self.object_size), self.object_count)
        boxes = np.hstack([corners, corners + self.object_size])
        record = build_record(Image.new("RGB", (64, 64)), boxes, [1] * self.object_count)
        record = dataclasses.replace(record, height=self.image_size[0], width=self.image_size[1])
        train = SplitInfo(self.image_count, 1, self.object_count, masks=0)
        splits = {"train": train, "val": dataclasses.replace(train, pictures=self.image_count // 5)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Dataset, "list_files", lambda *_: [])
            for module in (planner, fitting):
                patch.setattr(module, "sample_records", lambda *_: self.records or [record])
            dataset = Dataset(Path("records"), ("first", "second"), (1, 2), splits, "")
            return fitting.fit_to_data(plan, [dataset], devices)

    def plan(self, devices=CPU, initial=None, **options):
        """Returns the setup of a new model and the summary of its plan."""
        plan = resolver.resolve_new_model(resolver.parse_request(**options), initial)
        return plan.setup, self.fit(plan, devices)

    def get_config(self, *args, **options):
        return self.plan(*args, **options)[0].config


@functools.cache
def plan_aerial():
    return Data(**AERIAL, object_count=300).plan()


@pytest.mark.parametrize("image_size", [(100, 150), (900, 500), (300, 1700), (1000, 1200)])
@pytest.mark.parametrize("tile_scale", [0, 0.8])
def test_geometry_matches_preprocessor_and_tile_pyramid(image_size, tile_scale):
    record = build_record(Image.new("RGB", image_size[::-1]), [], [])
    geometry = Geometry(DatasetStatistics.from_records([record]), (384, 512), tile_scale)
    preprocessor, size = Preprocessor((384, 512), tile_scale=tile_scale), tf.constant(image_size)
    pyramid = TilePyramid(tf.zeros([*image_size, 3], tf.uint8), size, preprocessor, 0.2)
    assert geometry.tile_sizes.tolist() == [preprocessor.compute_tile_size(size).numpy().tolist()]
    assert geometry.count_tiles(0.2) == int(pyramid.tile_count)


@pytest.mark.parametrize(
    ("image_size", "object_size", "expected"),
    [
        ((480, 640), (60, 60), [384, 512]),
        ((640, 480), (60, 60), [384, 512]),
        ((1000, 1000), (90, 90), [512, 512]),
        ((400, 2000), (90, 90), [224, 992]),
        ((3000, 4000), (2000, 2000), [192, 256]),
        ((32, 32), (8, 8), [256, 256]),
        ((480, 640), (17, 17), [480, 608]),
    ],
)
def test_input_size_follows_images_and_objects(image_size, object_size, expected):
    model = Data(image_size, object_size, image_count=50).get_config().task.model
    assert (model.input_size, model.tiling.scale, model.min_level) == (expected, 0, 3)


def test_input_size_shrinks_for_budget_unless_objects_or_epochs_forbid_it():
    large = Data(image_count=5000)
    assert large.get_config().task.model.input_size == [288, 384]
    assert large.get_config(epochs=2).task.model.input_size == [384, 512]
    assert large.get_config(GPU).task.model.input_size == [384, 512]
    small_objects = dataclasses.replace(large, object_size=(15, 15))
    assert small_objects.get_config().task.model.input_size == [384, 512]


@pytest.mark.parametrize(("object_side", "scale"), [(20, 1), (56, 0.5), (400, 0)])
def test_tiling_brings_median_object_to_target_size(object_side, scale):
    model = Data((4000, 6000), (object_side,) * 2, 50).get_config().task.model
    assert model.tiling.scale == scale


def test_tiling_counts_proposals_views_and_epochs_in_tiles():
    config = plan_aerial()[0].config
    model, crop_count = config.task.model, 2000 * 3000 / (384 * 512)
    assert model.detection_generator.max_num_detections == 300
    assert model.roi_generator.test_num_proposals < 300
    assert config.task.train_data.view_count >= round(crop_count)
    steps = Data(**AERIAL).get_config(epochs=2).trainer.train_steps
    assert steps == pytest.approx(2 * 30 * crop_count / 4, abs=1)


@pytest.mark.parametrize("options", [{}, {"epochs": 3}])
def test_resumed_run_keeps_its_plan(options):
    stored = Data(**AERIAL).plan(**options)[0]
    run = resolver.StoredRun(Path("run"), stored, 10)
    plan = resolver.resolve_resumed_run(resolver.parse_request(**options), run)
    assert Data(**AERIAL | {"object_size": (900, 90)}).fit(plan) is None
    assert not diff_configs(plan.setup.config, stored.config)


def test_initial_checkpoint_keeps_architecture_but_not_tiling():
    initial = resolver.InitialCheckpoint(Path("run/ckpt-9"), plan_aerial()[0])
    model = Data((2000, 3000), (100, 2000)).get_config(initial=initial).task.model
    assert (model.input_size, model.tiling.scale) == ([384, 512], 0)
    assert model.anchor.aspect_ratios == [0.5, 1, 2]


def test_explicit_size_wins_with_warning(capsys):
    model = Data(**AERIAL).get_config(image_size=640).task.model
    assert (model.input_size, model.tiling.scale) == ([640, 640], 0)
    assert "small ones 6 px" in (output := capsys.readouterr().out) and "tiling.scale=1." in output


def test_explicit_settings_win():
    overrides = {
        "task.model.tiling.scale": 0,
        "task.model.min_level": 3,
        "task.model.anchor.anchor_size": 3.0,
        "task.model.anchor.aspect_ratios": [1.0],
        "task.train_data.parser.aug_rand_hflip": True,
        "task.train_data.parser.aug_rand_vflip": True,
        "task.train_data.view_count": 0,
        "trainer.train_steps": 700,
        "trainer.validation_interval": 7,
        "trainer.validation_steps": -1,
    }
    data = Data(**AERIAL | {"object_size": (10, 100)})
    config = data.get_config(params_override=overrides)
    actual = {key: functools.reduce(getattr, key.split("."), config) for key in overrides}
    assert actual == overrides


def test_paper_detector_keeps_its_input_and_anchors():
    request = resolver.parse_request(experiment="ctx_maskrcnn_r101")
    request.overrides["task.model.include_mask"] = False
    plan = resolver.resolve_new_model(request)
    expected = plan.setup.config.task.model.replace(num_classes=3)
    Data(**AERIAL | {"object_size": (10, 100)}).fit(plan)
    assert not diff_configs(plan.setup.config.task.model, expected)


@pytest.mark.parametrize("tile_scale", [0, 1])
def test_sample_without_objects_keeps_the_experiments_detector(tile_scale):
    data = Data(records=(build_record(Image.new("RGB", (900, 700)), [], []),))
    config = data.get_config(params_override={"task.model.tiling.scale": tile_scale})
    assert config.task.model.min_level == 3 and config.trainer.train_steps >= rules.MIN_STEPS


def test_tiny_objects_get_finer_level_and_anchors():
    model = Data((512, 640), (4, 4), 50).get_config().task.model
    assert model.min_level == 2 and model.anchor.anchor_size * 4 <= 8


def test_text_lines_get_wide_anchors():
    ratios = Data((1100, 850), (30, 600)).get_config().task.model.anchor.aspect_ratios
    assert ratios == [20]


def test_mirrored_classes_turn_the_flip_off():
    config = Data(records=tuple(generate_records(["left", "right"], 10))).get_config()
    assert not config.task.train_data.parser.aug_rand_hflip


def test_views_need_frozen_transformer_on_cpu_and_reuse():
    assert Data().get_config().task.train_data.view_count >= rules.MIN_VIEWS
    for options in [
        {"devices": GPU},
        {"epochs": 1},
        {"experiment": "ctx_fasterrcnn_small"},
        {"params_override": "task.model.backbone.dinov2.trainable_blocks=2"},
    ]:
        assert Data().get_config(**options).task.train_data.view_count == 0


@settings(max_examples=10)
@given(
    image_count=strategies.sampled_from([20, 100, 500, 3000, 100_000]),
    image_size=strategies.tuples(*[strategies.integers(32, 8000)] * 2),
    fraction=strategies.sampled_from([0.005, 0.02, 0.1, 0.9]),
)
def test_plan_keeps_its_bounds(image_count, image_size, fraction):
    object_size = tuple(max(fraction * side, 2) for side in image_size)
    setup, summary = Data(image_size, object_size, image_count).plan()
    trainer, data = setup.config.trainer, setup.config.task.train_data
    inputs = trainer.train_steps * data.global_batch_size
    assert inputs >= rules.PRESETS["medium"].min_epochs * image_count
    assert (trainer.train_steps - 1) // trainer.validation_interval >= 3
    assert data.view_count * image_count <= inputs
    assert min(size := setup.config.task.model.input_size) >= 32 and np.prod(size) <= 768**2
    min_steps = max(rules.MIN_STEPS, image_count)  # Four epochs of four images.
    assert summary.training_seconds <= BUDGET_SECONDS or trainer.train_steps <= min_steps


@pytest.mark.parametrize("image_count", [500, 1000, 5000])
def test_time_budget_never_turns_tiling_on(image_count):
    assert Data((960, 1280), (42, 42), image_count).get_config().task.model.tiling.scale == 0


def test_single_view_is_not_cropped_and_long_run_gets_more_views():
    data = Data(image_count=5000)
    short, long = (data.get_config(**x).task.train_data for x in ({}, {"epochs": 50}))
    assert (short.view_count, short.parser.aug_scale_max) == (1, 1)
    assert long.view_count >= 4 and long.parser.aug_scale_max > 1


def test_feature_cache_limit_changes_no_other_setting():
    key = "task.train_data.feature_cache_gib"
    limited = Data().get_config(params_override={key: 0.0})
    assert list(diff_configs(Data().get_config(), limited)) == [key]


def test_costly_validation_uses_part_of_the_split():
    setup, _ = Data(image_count=100_000).plan(epochs=0.1)
    trainer, batch_size = setup.config.trainer, setup.config.task.validation_data.global_batch_size
    assert 0 < 4 * trainer.validation_steps * batch_size < 0.25 * 10_000
    assert Data(image_count=100).get_config().trainer.validation_steps == -1
