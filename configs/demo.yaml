# The demo's detector: narrow, and trained from random weights on small generated scenes.
task:
  model:
    input_size: [128, 192]
    backbone_weights: random
    backbone: {resnet: {model_id: 10, depth_multiplier: 0.25}}
    decoder: {fpn: {num_filters: 48}}
    max_level: 4
    anchor: {anchor_size: 3.5}
    rpn_head: {num_filters: 48}
    detection_head: {fc_dims: 128}
    roi_generator:
      {pre_nms_top_k: 200, test_pre_nms_top_k: 200, num_proposals: 48, test_num_proposals: 48}
    roi_sampler: {num_sampled_rois: 32}
trainer:
  train_steps: 800
  validation_interval: 800
  optimizer_config: {learning_rate: {cosine: {initial_learning_rate: 0.002}}}
