# @package _global_
defaults:
  - override /schedule: full

pretrained: null
encoder:
  kind: bilstm
  embedding: 300
  hidden: 300
  layers: 1
tokenizer:
  vocab_size: 8000
