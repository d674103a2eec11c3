# Region Average Pooling, table 1: FRCNN.
experiment: ctx_fasterrcnn_vgg16
context: none
task:
  model:
    anchor: {anchor_size: 8.0, num_octaves: 3}
  losses: {l2_weight_decay: 0.0005}
  train_data: {global_batch_size: 2, split: train+val}
  validation_data: {split: test}
trainer:
  train_steps: 200000
  optimizer_config:
    backbone_learning_rate_factor: 1.0
    optimizer: {type: sgd}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: [50000, 150000], values: [0.001, 0.0001, 0.00001]}
