# @package _global_
# An accurate recipe for English, at a size for a laptop. docs/encoders.md says how it was chosen.
defaults:
  - override /layers: layer_10
  - override /head: branching_narrow
  - override /schedule: head_only_steady

pretrained: hf:intfloat/e5-base-v2
self_training:
  epochs: 3
  # On this encoder the texts seldom hurt, so most of a strict check's refusals are noise.
  tolerance: 2
