defaults:
  - base/classifier
  - _self_

name: head_only
epochs: 20
cache_states: true
phases:
  - {groups: 1}
