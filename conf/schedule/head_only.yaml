defaults:
  - base/classifier
  - _self_

name: head_only
# Far shorter than the article's 20 epochs at 0.02, which overfit states that carry no encoder dropout.
lr: 0.006
epochs: 5
min_steps: 80
cache_states: true
phases:
  - {groups: 1}
