# @package _global_
# accurate_english on an encoder that takes four times the work. docs/encoders.md says how it was chosen.
defaults:
  - accurate_english
  - _self_

pretrained: hf:intfloat/e5-large-v2
layers:
  index: 22
# On states 1,024 wide, this keeps the head's file under 100,000 bytes.
head:
  att: [16]
  agg: [24, auto]
