# Chosen by stage=finetune with pretrained=hf:…. A transformer trains at 1/40 of schedule.lr.
defaults:
  - base/language_model
  - _self_

name: finetune_hub
lr: 0.002
lr_decay: 1.3
epochs: 3
batch_size: 8
window: 256
shape: slanted_triangular
weight_decay: 0.01
phases:
  - {groups: all}
