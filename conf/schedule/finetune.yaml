defaults:
  - base/language_model
  - _self_

name: finetune
lr: 0.002
epochs: 10
phases:
  - {groups: 1, epochs: 1, lr_scale: 10}
  - {groups: all}
