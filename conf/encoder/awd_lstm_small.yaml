# @package _global_
defaults:
  - override /schedule: full

pretrained: null
encoder:
  kind: awd_lstm
  embedding: 256
  hidden: 512
  layers: 2
tokenizer:
  vocab_size: 8000
