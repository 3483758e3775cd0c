# Averages AGG's features with equal weights.
defaults:
  - branching
  - _self_

att: null
