defaults:
  - last
  - _self_

kind: mix
