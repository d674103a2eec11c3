# Context Refinement, table 3: DRFCN.
experiment: ctx_drfcn_r101
context: none
task:
  losses: {l2_weight_decay: 0.0001}
  train_data: {global_batch_size: 1}
trainer:
  train_steps: 1190000
  optimizer_config:
    backbone_learning_rate_factor: 1.0
    optimizer: {type: sgd}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: [900000], values: [0.001, 0.0001]}
