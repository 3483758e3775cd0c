defaults:
  - last
  - _self_

cells: true
