# @package _global_
# The most accurate recipe found for English on a CPU. docs/encoders.md says how it was chosen.
defaults:
  - override /head: branching_narrow

pretrained: hf:intfloat/e5-base-v2
layers:
  index: 10
