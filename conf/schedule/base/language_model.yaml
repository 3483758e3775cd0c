# @package schedule
batch_size: 64
window: 70
shape: one_cycle
lr_decay: 2.6
weight_decay: 0.1
clip: 1.0
activation_penalty: 2
change_penalty: 1
gist_weight: 0
sampled_pieces: null
dropout:
  embedding: 0.02
  input: 0.25
  weight: 0.2
  hidden: 0.15
  output: 0.1
