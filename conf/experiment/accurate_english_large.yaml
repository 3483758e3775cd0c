# @package _global_
# accurate_english on an encoder that takes four times the work. docs/encoders.md says how it was chosen.
defaults:
  - accurate_english
  - _self_
  - override /layers: layer_22
  - override /head: branching_narrower

pretrained: hf:intfloat/e5-large-v2
