# @package _global_
defaults:
  - /awd_lstm_spec@encoder
  - _self_
  - override /schedule: full

pretrained: null
encoder:
  embedding: 256
  hidden: 512
  layers: 2
tokenizer:
  vocab_size: 8000
