# @package _global_
# Lin et al.'s model at the size of the Gluon article: a BiLSTM from scratch, with d = 10 and r = 5.
# The article cuts each sentence at 20 tokens. Nothing is cut here.
defaults:
  - override /encoder: bilstm_small
  - override /head: self_attention_small

schedule:
  lr: 0.01
  epochs: 5
  batch_size: 32
  drop_mult: 0.25
  label_smoothing: 0
