# Context Refinement, table 2: FRCNN, VGG.
experiment: ctx_fasterrcnn_vgg16
context: none
task:
  model:
    anchor: {anchor_size: 8.0, num_octaves: 3}
  losses: {l2_weight_decay: 0.0001}
  train_data: {global_batch_size: 1, split: train+val}
  validation_data: {split: test}
trainer:
  train_steps: 110000
  optimizer_config:
    backbone_learning_rate_factor: 1.0
    optimizer: {type: sgd}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: [80000], values: [0.001, 0.0001]}
