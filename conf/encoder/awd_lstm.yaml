# @package _global_
defaults:
  - /awd_lstm_spec@encoder
  - _self_
  - override /schedule: full

pretrained: null
tokenizer:
  vocab_size: 30000
