import dataclasses
import re

import pytest
import yaml
from official.modeling import hyperparams

from ctx_tf.configs import resolver, schema
from ctx_tf.configs.fields import POSITIVE, setting
from ctx_tf.configs.keys import index_keys
from ctx_tf.configs.schema import backbone
from ctx_tf.utils.errors import UserError

MODEL, OPTIMIZATION = "task.model.", "trainer.optimizer_config."


def resolve(**options):
    return resolver.resolve_new_model(resolver.parse_request(**options)).setup.config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.model.anchor.anchor_sise=3", "Did you mean task.model.anchor.anchor_size?"),
        ("input_size=[64,64]", "Did you mean task.model.input_size?"),
        ("trainer.train_steps.x=3", "Unknown config key trainer.train_steps.x"),
        ("trainer.train_steps=many", "trainer.train_steps must have type int; got 'many'"),
        ("trainer.train_steps=-3", "trainer.train_steps must be above 0; got -3"),
        ("task.model=3", "task.model must have type mapping"),
        (f"{MODEL}mask_head=null", "mask_head must have type mapping"),
        (f"{OPTIMIZATION}optimizer.type=null", "optimizer.type must have type str"),
        (f"{MODEL}input_size=[8,8]", "input_size must be two sides in [32, 8192]; got [8,8]"),
        (f"{MODEL}context.rpn.tau=1.5", "tau must be in [0, 1); got 1.5"),
        (f"{MODEL}anchor.anchor_size=.nan", "anchor_size must be above 0"),
        (f"{MODEL}context.pooling=max", "pooling must be one of"),
        (f"{MODEL}backbone.type=mobilenet", "backbone.type must be one of resnet, vgg"),
        (f"{MODEL}backbone.resnet.deformable=true", "deformable must be true with"),
        (f"{MODEL}decoder.type=identity", "must both be 4"),
        (f"{MODEL}stock_layers=true", "needs a stock checkpoint"),
        (f"{OPTIMIZATION}learning_rate.type=stepwise", "stepwise needs boundaries"),
        ("runtime.distribution_strategy=tpu", "distribution_strategy must be one of"),
        ("task.freeze_detector=true", "needs task.init_checkpoint"),
        ("task.train_data.input_path=records", "follows from --data"),
    ],
)
def test_invalid_override_is_rejected_by_name(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolve(params_override=override)


@pytest.mark.parametrize(
    ("options", "override", "cause"),
    [
        ({}, f"{MODEL}context.rpn.tau=0.6", f"{MODEL}context.rpn.enabled=false"),
        ({}, f"{MODEL}mask_head.num_convs=1", f"{MODEL}include_mask=false"),
        ({}, f"{MODEL}backbone.resnet.se_ratio=0.25", f"{MODEL}stock_layers=false"),
        ({}, f"{OPTIMIZATION}optimizer.sgd.nesterov=true", f"{OPTIMIZATION}optimizer.type=adamw"),
        ({}, f"{MODEL}roi_sampler.cascade_iou_thresholds=[0.6]", "ctx-tf does not use"),
        ({}, "trainer.preemption_on_demand_checkpoint=true", "ctx-tf does not use"),
        ({}, "task.validation_data.seed=1", "ctx-tf does not use"),
        (
            {"context": "none"},
            "task.losses.refinement_weight=2",
            f"{MODEL}context.rpn.enabled=false and {MODEL}context.second_stage.type=none",
        ),
        (
            {"experiment": "ctx_fasterrcnn_vgg16"},
            f"{MODEL}decoder.fpn.num_filters=64",
            f"{MODEL}decoder.type=identity",
        ),
        (
            {"experiment": "ctx_fasterrcnn_vgg16"},
            f"{MODEL}backbone.resnet.model_id=18",
            f"{MODEL}backbone.type=vgg",
        ),
    ],
)
def test_override_without_effect_names_its_switch(options, override, cause):
    with pytest.raises(UserError, match=re.escape(f"{override} has no effect because {cause}")):
        resolve(params_override=override, **options)


def test_passthrough_section_accepts_undeclared_keys():
    config = resolve(params_override=f"{OPTIMIZATION}optimizer.adamw.beta_2=0.95")
    assert config.trainer.optimizer_config.optimizer.adamw.beta_2 == 0.95


def test_switches_name_declared_keys():
    keys = index_keys()
    names = {
        name
        for key in keys.values()
        if key.is_used
        for switch in key.switches
        for name in switch.keys
    }
    assert f"{MODEL}include_mask" in names
    assert all(keys[name].info for name in names)


def test_registered_backbone_is_validated_and_stored(monkeypatch, tmp_path):
    @dataclasses.dataclass
    class Narrow(hyperparams.Config):
        width: int = setting(8, "Channels.", POSITIVE)
        strides: tuple[int, ...] = (2, 2)

    path = tmp_path / "params.yaml"
    with monkeypatch.context() as patch:
        patch.setattr(backbone, "_REGISTERED_CONFIGS", {})
        schema.register_backbone_config("narrow", Narrow)
        section = {"type": "narrow", "narrow": {"width": 4, "strides": [1, 2]}}
        path.write_text(
            yaml.safe_dump(resolve(params_override={f"{MODEL}backbone": section}).as_dict())
        )
        assert resolver.read_stored_config(path).task.model.backbone.get() == Narrow(
            width=4, strides=[1, 2]
        )
        with pytest.raises(UserError, match=r"narrow\.width must be above 0"):
            resolve(params_override={f"{MODEL}backbone": section | {"narrow": {"width": 0}}})
        with pytest.raises(ValueError, match="unused identifier"):
            schema.register_backbone_config("resnet", Narrow)
    with pytest.raises(UserError, match=r"backbone 'narrow'\. Import the module"):
        resolver.read_stored_config(path)
