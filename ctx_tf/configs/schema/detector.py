"""`task.model`."""

import operator
from dataclasses import dataclass

from official.modeling import hyperparams
from official.vision.configs import common, decoders, maskrcnn

from ctx_tf.configs.fields import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    Scope,
    Switch,
    at_least,
    one_of,
    section,
    setting,
    unless,
    when,
)
from ctx_tf.configs.schema.backbone import Backbone
from ctx_tf.configs.schema.context import Context
from ctx_tf.images.pixel_format import ALPHA_MODES, BIT_DEPTHS, PixelFormat

HAS_MASKS = when("task.model.include_mask", True)
_HAS_FPN = when("task.model.decoder.type", "fpn")
_HAS_FC_HEAD = when("task.model.detection_head.type", "fc")
_HAS_STOCK_LAYERS = when("task.model.stock_layers", True)
_HAS_OWN_LAYERS = when("task.model.stock_layers", False)
_HAS_SEVERAL_LEVELS = Switch(
    "task.model.min_level<max_level", ("task.model.min_level", "task.model.max_level"), operator.lt
)
_INPUT_SIZE = Constraint(
    "two sides in [32, 8192]",
    lambda size: len(size) >= 2 and all(32 <= side <= 8192 for side in size[:2]),
)
_ASPECT_RATIOS = Constraint(
    "non-empty and above 0", lambda ratios: bool(ratios) and all(map(POSITIVE.accepts, ratios))
)
_TILE_SCALE = Constraint("in [0, 4]", lambda scale: 0 <= scale <= 4)
_TILE_OVERLAP = Constraint("in [0.05, 0.5]", lambda overlap: 0.05 <= overlap <= 0.5)


@dataclass
class Tiling(hyperparams.Config):
    scale: float = setting(
        0.0,
        "Images are resized by this factor and cut into tiles of at most `input_size`. 0 disables "
        "tiling. Follows the dataset.",
        _TILE_SCALE,
    )
    overlap: float = setting(
        0.2,
        "Minimum overlap of adjacent tiles, as a fraction of a tile's side.",
        _TILE_OVERLAP,
    )


@dataclass
class PixelFormatConfig(hyperparams.Config):
    bit_depth: int = setting(
        16,
        "Significant bits of 16-bit image files. Follows the dataset.",
        one_of(*BIT_DEPTHS),
        is_computed=True,
    )
    alpha: str = setting(
        "drop",
        "The background of transparent pixels. Follows the dataset.",
        one_of(*ALPHA_MODES),
        is_computed=True,
    )


@dataclass
class FPN(decoders.FPN):
    num_filters: int = setting(256, "Channels of each level.", POSITIVE)
    fusion_type: str = setting("sum", "How levels are merged.", one_of("sum", "concat"))
    use_separable_conv: bool = setting(False, "Depthwise-separable convolutions.")


@dataclass
class Decoder(decoders.Decoder):
    type: str = setting("fpn", "`identity` uses backbone level 4 alone.", one_of("fpn", "identity"))
    fpn: FPN = section(FPN)


@dataclass
class NormActivation(common.NormActivation):
    activation: str = setting("relu", "The activation of the stock layers.")
    norm_momentum: float = 0.997
    norm_epsilon: float = setting(1e-4, "The epsilon of their batch normalization.", POSITIVE)


@dataclass
class Anchor(maskrcnn.Anchor):
    anchor_size: float = setting(
        8.0, "Side of the smallest anchor, in strides. Follows the dataset.", POSITIVE
    )
    aspect_ratios: list[float] = setting(
        [0.5, 1.0, 2.0], "Width over height. Follows the dataset.", _ASPECT_RATIOS
    )
    num_scales: int = setting(1, "Anchor sizes per octave.", POSITIVE)
    num_octaves: int = setting(1, "Octaves per level. A single level needs several.", POSITIVE)


@dataclass
class RPNHead(maskrcnn.RPNHead):
    num_convs: int = setting(1, "Hidden 3x3 convolutions.", NON_NEGATIVE)
    num_filters: int = setting(256, "Their channels.", POSITIVE)
    use_separable_conv: bool = setting(False, "Depthwise-separable convolutions.")


@dataclass
class ROIGenerator(maskrcnn.ROIGenerator):
    pre_nms_top_k: int = setting(
        2000, "Anchors that enter NMS in training.", POSITIVE, scope=Scope.TRAINING
    )
    nms_iou_threshold: float = setting(
        0.7, "IoU threshold of that NMS.", FRACTION, scope=Scope.TRAINING
    )
    num_proposals: int = setting(
        1000, "Proposals per image in training.", POSITIVE, scope=Scope.TRAINING
    )
    test_pre_nms_top_k: int = setting(1000, "Anchors that enter NMS in inference.", POSITIVE)
    test_nms_iou_threshold: float = setting(0.7, "IoU threshold of that NMS.", FRACTION)
    test_num_proposals: int = setting(1000, "Proposals per image in inference.", POSITIVE)
    search_finest_level: bool = setting(
        False,
        "On the finest level, the RPN probes every ninth cell and then runs near the best only.",
        requires=[
            when("task.model.rpn_head.num_convs", 1),
            when("task.model.rpn_head.use_separable_conv", False),
            _HAS_OWN_LAYERS,
            _HAS_SEVERAL_LEVELS,
        ],
    )


@dataclass
class ROISampler(maskrcnn.ROISampler):
    mix_gt_boxes: bool = setting(True, "Adds the ground-truth boxes to the candidates.")
    num_sampled_rois: int = setting(512, "RoIs per image that train the box head.", POSITIVE)
    foreground_fraction: float = setting(0.25, "Maximum fraction of positives.", FRACTION)
    foreground_iou_threshold: float = setting(0.5, "Minimum IoU of a positive.", FRACTION)
    background_iou_high_threshold: float = setting(0.5, "A negative's IoU is below it.", FRACTION)
    background_iou_low_threshold: float = setting(0.0, "Minimum IoU of a negative.", FRACTION)


@dataclass
class ROIAligner(maskrcnn.ROIAligner):
    crop_size: int = setting(7, "Side of a pooled RoI, in cells.", at_least(2))
    canonical_size: int = setting(
        224, "A box with this side is pooled from level 4.", POSITIVE, requires=[_HAS_FPN]
    )


@dataclass
class DetectionHead(maskrcnn.DetectionHead):
    type: str = setting("fc", "The box head.", one_of("fc", "vgg", "res5", "position_sensitive"))
    num_convs: int = setting(4, "Hidden convolutions.", NON_NEGATIVE, requires=[_HAS_FC_HEAD])
    num_filters: int = setting(256, "Their channels.", POSITIVE, requires=[_HAS_FC_HEAD])
    use_separable_conv: bool = setting(
        False, "Depthwise-separable convolutions.", requires=[_HAS_FC_HEAD]
    )
    num_fcs: int = setting(1, "Hidden dense layers.", NON_NEGATIVE, requires=[_HAS_FC_HEAD])
    fc_dims: int = setting(
        1024, "Their width.", POSITIVE, requires=[unless("task.model.detection_head.type", "res5")]
    )
    class_agnostic_bbox_pred: bool = setting(False, "All classes share one box per RoI.")


@dataclass
class DetectionGenerator(maskrcnn.DetectionGenerator):
    pre_nms_score_threshold: float = setting(0.05, "Minimum class probability.", FRACTION)
    pre_nms_top_k: int = setting(5000, "Pairs of a RoI and a class that enter NMS.", POSITIVE)
    nms_iou_threshold: float = setting(0.5, "IoU threshold of the per-class NMS.", FRACTION)
    max_num_detections: int = setting(
        100,
        "Maximum detections per image. Crowded training data raises it and the limits on "
        "proposals and NMS inputs. Raising it for a stored model raises those too.",
        POSITIVE,
    )


@dataclass
class MaskHead(maskrcnn.MaskHead):
    num_convs: int = setting(4, "Hidden convolutions.", NON_NEGATIVE)
    num_filters: int = setting(256, "Their channels.", POSITIVE)
    use_separable_conv: bool = setting(False, "Depthwise-separable convolutions.")
    upsample_factor: int = setting(2, "Side of a mask over that of the pooled RoI.", POSITIVE)
    class_agnostic: bool = setting(False, "All classes share one mask per RoI.")


@dataclass
class MaskSampler(maskrcnn.MaskSampler):
    num_sampled_masks: int = setting(128, "RoIs per image that train the mask head.", POSITIVE)


@dataclass
class MaskROIAligner(maskrcnn.MaskROIAligner):
    crop_size: int = setting(14, "Side of a pooled RoI, in cells.", at_least(2))


@dataclass
class Detector(maskrcnn.MaskRCNN):
    num_classes: int = setting(
        0, "Classes, with the background. Follows the dataset.", POSITIVE, is_computed=True
    )
    input_size: list[int] = setting(
        [],
        "Limits on the short and the long side of the resized image, or of a tile. Follows the "
        "dataset. Shorthand: `--image_size`.",
        _INPUT_SIZE,
        scope=Scope.INFERENCE,
    )
    tiling: Tiling = section(Tiling, scope=Scope.INFERENCE)
    min_level: int = setting(
        2, "Finest level; its stride is `2**level`. Follows the dataset.", one_of(2, 3, 4, 5)
    )
    max_level: int = setting(6, "Coarsest level.", one_of(2, 3, 4, 5, 6, 7))
    include_mask: bool = setting(True, "Adds the mask head.")
    backbone_weights: str = setting(
        "imagenet",
        "`imagenet` (downloads the pretrained weights), `random`, a `.safetensors` file, or a "
        "directory of them.",
        requires=[_HAS_OWN_LAYERS],
        scope=Scope.RUN,
    )
    frozen_stages: int = setting(
        2,
        "1 freezes the stem, 2 also res2, and so on. 0 by default with random weights.",
        one_of(0, 1, 2, 3, 4, 5),
        requires=[_HAS_OWN_LAYERS],
    )
    stock_layers: bool = setting(
        False,
        "Uses the Model Garden's backbone and frozen batch normalization. Follows "
        "`task.init_checkpoint`.",
    )
    standardised: bool = setting(
        False,
        "Layer normalization, without weights, around the FPN and in dense hidden layers.",
        requires=[_HAS_FPN, _HAS_OWN_LAYERS],
    )
    pixel_format: PixelFormatConfig = section(PixelFormatConfig)
    backbone: Backbone = section(Backbone, passthrough=[_HAS_STOCK_LAYERS])
    decoder: Decoder = section(Decoder)
    norm_activation: NormActivation = section(NormActivation, requires=[_HAS_STOCK_LAYERS])
    anchor: Anchor = section(Anchor)
    rpn_head: RPNHead = section(RPNHead)
    roi_generator: ROIGenerator = section(ROIGenerator, scope=Scope.INFERENCE)
    roi_sampler: ROISampler = section(ROISampler, scope=Scope.TRAINING)
    roi_aligner: ROIAligner = section(ROIAligner)
    detection_head: DetectionHead = section(DetectionHead)
    detection_generator: DetectionGenerator = section(DetectionGenerator, scope=Scope.INFERENCE)
    mask_head: MaskHead = section(MaskHead, requires=[HAS_MASKS])
    mask_sampler: MaskSampler = section(MaskSampler, requires=[HAS_MASKS], scope=Scope.TRAINING)
    mask_roi_aligner: MaskROIAligner = section(MaskROIAligner, requires=[HAS_MASKS])
    context: Context = section(Context)

    def get_pixel_format(self) -> PixelFormat:
        return PixelFormat(self.pixel_format.bit_depth, self.pixel_format.alpha)

    def rpn_reads_windows(self) -> bool:
        """Whether a cell's RPN outputs depend on its 3x3 window only, alike on every level."""
        head = self.rpn_head
        return head.num_convs == 1 and not (head.use_separable_conv or self.stock_layers)

    def can_search_finest_level(self) -> bool:
        return self.rpn_reads_windows() and self.min_level < self.max_level
