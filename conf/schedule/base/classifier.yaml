# @package schedule
lr: 0.02
batch_size: 24
shape: one_cycle
lr_decay: 2.6
weight_decay: 0.1
clip: null
drop_mult: 1.25
label_smoothing: 0.1
grad_tokens: 1400
like_lengths: false
dropout:
  embedding: 0.05
  input: 0.4
  weight: 0.5
  hidden: 0.3
