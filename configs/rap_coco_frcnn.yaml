# Region Average Pooling, table 2: FRCNN.
experiment: ctx_fasterrcnn_vgg16
context: none
task:
  losses: {l2_weight_decay: 0.0005}
  train_data: {global_batch_size: 2}
trainer:
  train_steps: 800000
  optimizer_config:
    backbone_learning_rate_factor: 1.0
    optimizer: {type: sgd}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: [250000, 550000], values: [0.001, 0.0001, 0.00001]}
