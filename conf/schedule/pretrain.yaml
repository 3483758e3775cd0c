defaults:
  - base/language_model
  - _self_

name: pretrain
lr: 0.007
lr_decay: 1
epochs: 10
drop_mult: 0.5
phases:
  - {groups: all}
