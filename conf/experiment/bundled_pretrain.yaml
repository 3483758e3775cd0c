# @package _global_
# The bundled encoder's first stage. Give data.train the English Wikipedia text.
defaults:
  - override /stage: pretrain
  - override /encoder: awd_lstm_small

data:
  holdout: 0.005
schedule:
  lr: 0.008
  shape: slanted_triangular
  weight_decay: 0.02
  drop_mult: 0.1
  sampled_pieces: 1200
trainer:
  max_steps: 330
  validations: 1
save:
  name: English AWD-LSTM (Wikipedia)
