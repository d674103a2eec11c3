# Context Refinement, table 3: Mask RCNN.
experiment: ctx_maskrcnn_r101
context: none
task:
  losses: {l2_weight_decay: 0.0001}
  train_data: {global_batch_size: 16}
trainer:
  train_steps: 90000
  optimizer_config:
    backbone_learning_rate_factor: 1.0
    optimizer: {type: sgd}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: [60000, 80000], values: [0.02, 0.002, 0.0002]}
