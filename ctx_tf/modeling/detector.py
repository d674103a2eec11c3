"""The two-stage detector. Its attribute names are the keys of stored checkpoints."""

import functools
from collections.abc import Mapping

import tensorflow as tf
import tf_keras

from ctx_tf.configs import schema
from ctx_tf.losses.mask import GroundTruthMasks
from ctx_tf.losses.reduction import Losses
from ctx_tf.losses.target_assignment import GroundTruth
from ctx_tf.modeling.backbones import Backbone
from ctx_tf.modeling.context import refiners
from ctx_tf.modeling.context.proposal_refiner import ProposalRefiner
from ctx_tf.modeling.context.region_pooling import RegionPooling
from ctx_tf.modeling.context.scene_head import SceneHead, compute_class_prior
from ctx_tf.modeling.detection_generator import generate_detections
from ctx_tf.modeling.first_stage_outputs import FirstStageOutputs
from ctx_tf.modeling.fpn import FPN
from ctx_tf.modeling.heads.boundary_head import BoundaryHead
from ctx_tf.modeling.heads.box_heads import PositionSensitiveHead
from ctx_tf.modeling.heads.mask_head import MaskHead
from ctx_tf.modeling.regions import Refinement, Regions
from ctx_tf.modeling.rpn.anchors import AnchorGenerator
from ctx_tf.modeling.rpn.head import RPNHead
from ctx_tf.modeling.rpn.proposals import Proposals, find_candidates, select_proposals
from ctx_tf.ops.convolution import use_training_convolutions
from ctx_tf.ops.layer_normalization import normalize_features
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.ops.roi_align import RoIAligner

type Layer = tf_keras.layers.Layer
type Outputs = dict[str, tf.Tensor]
type Batch = Mapping[str, tf.Tensor]

REQUIRED_PARTS = ("backbone", "decoder", "rpn_head", "detection_head")
_OPTIONAL_PARTS = (
    "mask_head",
    "proposal_refiner",
    "region_pooling",
    "paper_refiner",
    "repooled_refiner",
    "edge_reader",
    "scene_head",
)
_MAX_POOLED_LEVEL = 5
# With a level appended, the key of a frozen map in a training example.
_FROZEN_MAP_PREFIX = "frozen_map_"


class Detector(tf_keras.Model):
    """Faster R-CNN, Mask R-CNN or R-FCN, with any of the context parts.

    Images are float32 [B, H, W, 3] from `preprocessor`, and `image_sizes` float32 [B, 2] their
    height and width without padding. Boxes are ymin, xmin, ymax, xmax in pixels of those images.
    """

    def __init__(
        self,
        config: schema.Detector,
        preprocessor: Preprocessor,
        *,
        backbone: Layer,
        decoder: FPN | None,
        rpn_head: RPNHead,
        detection_head: Layer,
        mask_head: MaskHead | None = None,
        proposal_refiner: ProposalRefiner | None = None,
        region_pooling: RegionPooling | None = None,
        paper_refiner: refiners.PaperRefiner | None = None,
        repooled_refiner: refiners.RepooledRefiner | None = None,
        edge_reader: BoundaryHead | None = None,
        scene_head: SceneHead | None = None,
    ) -> None:
        super().__init__(name="detector", autocast=False)
        self.config = config
        self.preprocessor = preprocessor
        self.include_mask = mask_head is not None
        self.max_detections = config.detection_generator.max_num_detections
        self._anchor_generator = AnchorGenerator(config.anchor)
        self.backbone = backbone
        self.decoder = decoder
        self.rpn_head = rpn_head
        self.detection_head = detection_head
        self.mask_head = mask_head
        self.proposal_refiner = proposal_refiner
        self.region_pooling = region_pooling
        self.paper_refiner = paper_refiner
        self.repooled_refiner = repooled_refiner
        self.edge_reader = edge_reader
        self.scene_head = scene_head
        if config.standardised:
            # Layer normalization has no weights, so this key marks the checkpoints that use it.
            self.standardised = tf.Variable(1.0, trainable=False, name="standardised")

    @property
    def refiner(self) -> refiners.Refiner | None:
        return self.paper_refiner or self.repooled_refiner

    def get_parts(self) -> dict[str, Layer]:
        """The parts that this detector has, by attribute name."""
        parts = {name: getattr(self, name) for name in (*REQUIRED_PARTS, *_OPTIONAL_PARTS)}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def has_frozen_inputs(self) -> bool:
        return isinstance(self.backbone, Backbone) and self.backbone.has_frozen_maps

    def compute_frozen_inputs(self, image: tf.Tensor, image_size: tf.Tensor) -> Outputs:
        """The float16 maps [h, w, C] that can replace an `image` [H, W, 3] in `compute_losses`."""
        maps = self.backbone.compute_frozen_maps(
            image[tf.newaxis], image_size[tf.newaxis], self.config.min_level
        )
        return {
            _FROZEN_MAP_PREFIX + level: tf.saturate_cast(tf.cast(x[0], tf.float32), tf.float16)
            for level, x in maps.items()
        }

    def run_first_stage(
        self, images: tf.Tensor, image_sizes: tf.Tensor, training: bool = False
    ) -> FirstStageOutputs:
        """Computes features and proposals. `training` only selects the RPN's limits."""
        return self._propose_regions(self._run_backbone(images, image_sizes), image_sizes, training)

    def _propose_regions(
        self, backbone_maps: dict[str, tf.Tensor], image_sizes: tf.Tensor, training: bool
    ) -> FirstStageOutputs:
        config, generator = self.config, self.config.roi_generator
        maps = self._run_decoder(backbone_maps)
        if training:
            top_k, count = generator.pre_nms_top_k, generator.num_proposals
            iou_threshold = generator.nms_iou_threshold
        else:
            top_k, count = generator.test_pre_nms_top_k, generator.test_num_proposals
            iou_threshold = generator.test_nms_iou_threshold

        search = generator.search_finest_level and config.can_search_finest_level()
        rpn, candidates = find_candidates(
            self.rpn_head, maps, self._anchor_generator, image_sizes, top_k, search
        )
        refined_rpn = None
        if self.proposal_refiner is not None:
            refined_rpn, candidates = self.proposal_refiner(candidates, image_sizes)
        proposals = select_proposals(candidates, image_sizes, iou_threshold, count)
        inference_proposals = Proposals(*(x[:, : generator.test_num_proposals] for x in proposals))

        max_level = config.max_level
        if not config.stock_layers:
            max_level = min(max_level, _MAX_POOLED_LEVEL)
        maps = {level: maps[level] for level in maps if level <= max_level}
        aligner = RoIAligner(maps, config.roi_aligner.canonical_size)
        last_level = max(backbone_maps, key=int)
        last_map, last_stride = backbone_maps[last_level], 2 ** int(last_level)
        if isinstance(self.detection_head, PositionSensitiveHead):
            pool_rois, last_stride = self.detection_head.create_pooler(last_map), 2**max_level
        else:
            pool_rois = functools.partial(aligner.pool_boxes, size=config.roi_aligner.crop_size)
        roi_maps = pool_rois(inference_proposals.boxes)

        pooled_context = scene_logits = None
        if self.region_pooling is not None:
            pooled_context = self.region_pooling.compute_context(
                maps[max_level], image_sizes / 2**max_level, inference_proposals, roi_maps
            )
        if self.scene_head is not None:
            scene_logits = self.scene_head(last_map, image_sizes / last_stride)
        return FirstStageOutputs(
            image_sizes=image_sizes,
            last_map=last_map,
            last_stride=last_stride,
            feature_maps=maps,
            aligner=aligner,
            pool_rois=pool_rois,
            rpn=rpn,
            refined_rpn=refined_rpn,
            proposals=proposals,
            inference_proposals=inference_proposals,
            inference_roi_maps=roi_maps,
            pooled_context=pooled_context,
            scene_logits=scene_logits,
        )

    def _run_backbone(self, images: tf.Tensor, image_sizes: tf.Tensor) -> dict[str, tf.Tensor]:
        # `training` is always false, so that batch norms stay frozen.
        if isinstance(self.backbone, Backbone):
            return self.backbone(images, image_sizes, training=False)
        return self.backbone(images, training=False)  # One of the Model Garden's.

    def _compute_training_maps(self, batch: Batch) -> dict[str, tf.Tensor]:
        if "image" in batch:
            return self._run_backbone(batch["image"], batch["size"])
        dtype = self.backbone.compute_dtype
        frozen_maps = {
            name.removeprefix(_FROZEN_MAP_PREFIX): tf.cast(values, dtype)
            for name, values in batch.items()
            if name.startswith(_FROZEN_MAP_PREFIX)
        }
        # The FPN takes every level of the backbone, also those that it does not read.
        empty_maps = {
            level: tf.zeros([0, 0, 0, shape[-1]], dtype)
            for level, shape in self.backbone.output_specs.items()
        }
        return empty_maps | self.backbone.complete_maps(frozen_maps, batch["size"])

    def _run_decoder(self, maps: dict[str, tf.Tensor]) -> dict[int, tf.Tensor]:
        config = self.config
        if self.decoder is not None:
            normalize = normalize_features if config.standardised else tf.identity
            maps = self.decoder(tf.nest.map_structure(normalize, maps), training=False)
            maps = tf.nest.map_structure(normalize, maps)
        return {level: maps[str(level)] for level in range(config.min_level, config.max_level + 1)}

    def classify_rois(
        self, first_stage: FirstStageOutputs, rois: tf.Tensor, valid: tf.Tensor
    ) -> Regions:
        """Runs the box head on any RoIs [B, R, 4]. They receive context but provide none."""
        return self._run_box_head(first_stage, rois, valid, first_stage.pool_rois(rois))

    def classify_proposals(self, first_stage: FirstStageOutputs) -> Regions:
        boxes, _, valid = first_stage.inference_proposals
        return self._run_box_head(first_stage, boxes, valid, first_stage.inference_roi_maps)

    def _run_box_head(
        self, first_stage: FirstStageOutputs, rois: tf.Tensor, valid: tf.Tensor, maps: tf.Tensor
    ) -> Regions:
        if self.region_pooling is not None:
            maps = self.region_pooling.mix_context(maps, first_stage.pooled_context)
        features, logits, deltas = self.detection_head(tf.reshape(maps, [-1, *maps.shape[2:]]))
        shape = [tf.shape(rois)[0], tf.shape(rois)[1]]
        return Regions(
            rois=rois,
            valid=valid,
            features=tf.reshape(features, [*shape, features.shape[-1]]),
            logits=tf.reshape(tf.cast(logits, tf.float32), [*shape, logits.shape[-1]]),
            deltas=tf.reshape(tf.cast(deltas, tf.float32), [*shape, deltas.shape[-1] // 4, 4]),
        )

    def postprocess(
        self, first_stage: FirstStageOutputs, predictions: Regions | Refinement
    ) -> Outputs:
        """Applies the scene prior, the quality score, the boundary head and NMS."""
        config, image_sizes = self.config.detection_generator, first_stage.image_sizes
        threshold = config.pre_nms_score_threshold
        regions = predictions.regions if isinstance(predictions, Refinement) else predictions
        if first_stage.scene_logits is not None:
            prior = compute_class_prior(first_stage.scene_logits)
            regions = regions._replace(logits=regions.logits + prior)
        if not isinstance(predictions, Refinement):
            scores = regions.compute_final_scores(threshold)
            return generate_detections(regions, scores, image_sizes, config)
        quality = None
        if predictions.quality_logits is not None:
            quality = refiners.compute_quality(predictions.quality_logits)
        scores = regions.compute_final_scores(threshold, quality)
        if self.edge_reader is not None:
            boxes = predictions.compute_final_boxes(image_sizes)
            boxes = self.edge_reader.refine_boxes(first_stage, boxes, regions.features, scores)
            predictions = predictions.replace_final_boxes(boxes)
        return generate_detections(regions, scores, image_sizes, config, predictions.corrections)

    @tf.autograph.experimental.do_not_convert
    def detect(self, images: tf.Tensor, image_sizes: tf.Tensor) -> Outputs:
        """Detects objects. Rows past `num_detections` [B] are zero.

        Returns:
            `detection_boxes` [B, N, 4], `detection_scores` and `detection_classes` [B, N],
            `num_detections`, `proposal_boxes` [B, P, 4], and for mask models `detection_masks`
            [B, N, m, m], probabilities within each box.
        """
        first_stage = self.run_first_stage(images, image_sizes)
        regions, refiner = self.classify_proposals(first_stage), self.refiner
        predictions = regions if refiner is None else refiner.refine(first_stage, regions)
        outputs = self.postprocess(first_stage, predictions)
        outputs["proposal_boxes"] = first_stage.inference_proposals.boxes
        if self.mask_head is not None:
            boxes, labels = outputs["detection_boxes"], outputs["detection_classes"]
            logits, indices = self.mask_head.predict_masks(
                first_stage.aligner, boxes, labels, labels > 0
            )
            shape = [tf.shape(labels)[0], self.max_detections, *logits.shape[1:]]
            outputs["detection_masks"] = tf.scatter_nd(indices, tf.sigmoid(logits), shape)
        return outputs

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> Outputs:
        return self.detect(images, image_sizes)

    @use_training_convolutions()
    def compute_losses(self, batch: Batch, config: schema.Task) -> Losses:
        """The unweighted losses [B] of every part, for a batch of the training input pipeline."""
        ground_truth = GroundTruth(batch["boxes"], batch["labels"], batch["crowd"])
        seeds = batch["seed"]
        first_stage = self._propose_regions(self._compute_training_maps(batch), batch["size"], True)
        losses = self.rpn_head.compute_losses(first_stage.rpn, ground_truth, seeds, config)
        if self.proposal_refiner is not None and first_stage.refined_rpn is not None:
            predictions = first_stage.refined_rpn
            losses |= self.proposal_refiner.compute_losses(predictions, ground_truth, seeds, config)

        sampler = config.model.roi_sampler
        rois = self.detection_head.sample_rois(first_stage.proposals, ground_truth, seeds, sampler)
        regions = self.classify_rois(first_stage, rois.boxes, rois.valid)
        losses |= self.detection_head.compute_losses(regions, rois, config)
        if self.mask_head is not None:
            masks = GroundTruthMasks(batch["masks"], batch["mask_boxes"], batch["has_mask"])
            losses |= self.mask_head.compute_losses(first_stage.aligner, rois, masks, config)

        if self.refiner is not None:
            refinement = self.refiner.refine(first_stage, self.classify_proposals(first_stage))
            boxes = refinement.compute_final_boxes(first_stage.image_sizes)
            losses |= self.refiner.compute_losses(refinement, boxes, ground_truth, config)
            if self.edge_reader is not None:
                losses |= self.edge_reader.compute_losses(
                    first_stage, refinement.regions, boxes, ground_truth, seeds
                )
        if self.scene_head is not None:
            losses |= self.scene_head.compute_losses(first_stage.scene_logits, ground_truth)
        return losses
