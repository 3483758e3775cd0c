# @package _global_
defaults:
  - override /schedule: full

pretrained: null
encoder:
  kind: awd_lstm
  embedding: 400
  hidden: 1152
  layers: 3
tokenizer:
  vocab_size: 30000
