defaults:
  - last
  - _self_

kind: concat
