# Averages the states themselves, with ATT's weights.
defaults:
  - branching
  - _self_

agg: []
