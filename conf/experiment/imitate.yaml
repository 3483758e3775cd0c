# @package _global_
# Fine-tune an AWD-LSTM to imitate a small English transformer. docs/unlabelled.md explains it.
defaults:
  - override /stage: finetune

data:
  holdout: 0.01
imitation:
  teacher: hf:intfloat/e5-small-v2
schedule:
  lr: 0.003
  lr_decay: 1
  epochs: 3
  batch_size: 64
  window: 96
  weight_decay: 0.02
  drop_mult: 0.4
  sampled_pieces: 600
  phases:
    - {groups: all}
trainer:
  validations: 2
