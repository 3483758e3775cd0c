defaults:
  - base/classifier
  - _self_

name: gradual
epochs: 10
like_lengths: true
phases:
  - {groups: 1, epochs: 1}
  - {groups: 2, epochs: 1, lr_scale: 0.5}
  - {groups: 3, epochs: 1, lr_scale: 0.25}
  - {groups: all, lr_scale: 0.05}
