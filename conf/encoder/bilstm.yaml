# @package _global_
defaults:
  - /bilstm_spec@encoder
  - _self_
  - override /schedule: full

pretrained: null
tokenizer:
  vocab_size: 8000
