defaults:
  - base/classifier
  - _self_

name: full
lr: 0.003
lr_decay: 1
epochs: 10
clip: 1.0
drop_mult: 0.5
phases:
  - {groups: all}
